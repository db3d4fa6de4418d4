"""Packs sequences into the rows of a micro-batch, and builds the inputs that keep them apart.

B: rows, T: tokens in a row, S: sequences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayapp.data.shards.example_rows import pack
from rayapp.recipe.data import Resets


class SharedTokens(NamedTuple):
    """Relates a row of K distinct tokens to the N tokens of the whole sequences. Both are arrays, or tensors."""

    kept_K: Any
    place_N: Any


class Inputs(NamedTuple):
    ids_BT: np.ndarray
    real_BT: np.ndarray
    """False for padding."""
    lengths_BT: np.ndarray
    """The length of the sequence that each token is in."""
    options: dict[str, Any]
    """Further arguments of the model."""
    segments: Sequence[int] | None = None
    """The lengths of the spans that attend only within themselves, counted through all rows."""
    shared: SharedTokens | None = None
    """Set if the arrays hold a common prefix only once. The segments are still those of whole sequences."""


def assign_rows(lengths_S: np.ndarray, capacity: int) -> np.ndarray:
    """Assigns each sequence a row. One that exceeds the capacity has a row to itself."""
    return pack(np.minimum(lengths_S, capacity), capacity)


def pack_inputs(
    sequences: Sequence[np.ndarray], row_S: np.ndarray, segmented: bool
) -> tuple[Inputs, np.ndarray]:
    """Returns the inputs, and where each sequence starts, counted through all rows."""
    lengths_S = np.array(list(map(len, sequences)))
    segments: list[list[int]] = [[] for _ in range(row_S.max() + 1)]
    width, starts = int(np.bincount(row_S, lengths_S).max()), []
    ids, positions, lengths = np.zeros((3, len(segments) * width), np.int64)
    filled = [0] * len(segments)
    for row, sequence in zip(row_S.tolist(), sequences, strict=True):
        starts.append(start := row * width + filled[row])
        span = slice(start, start + len(sequence))
        ids[span], positions[span], lengths[span] = sequence, np.arange(len(sequence)), len(sequence)
        segments[row].append(len(sequence))
        filled[row] += len(sequence)
    for row, used in enumerate(filled):
        if used < width:  # Padding is a sequence too, whose positions stay within the model's context.
            positions[row * width + used : (row + 1) * width] = np.arange(width - used) % lengths_S.max()
            segments[row].append(width - used)
    inputs = Inputs(
        ids.reshape(-1, width),
        np.arange(width) < np.array(filled)[:, None],
        lengths.reshape(-1, width),
        {"position_ids": positions.reshape(-1, width)} if segmented or len(segments) < len(sequences) else {},
        [length for row in segments for length in row] if segmented else None,
    )
    return inputs, np.array(starts, np.int64)


def reset_arguments(model: Any, positions_BT: Tensor, resets: Resets) -> dict[str, Any]:
    """The model's arguments that restart positions, attention or both wherever `positions_BT` restart."""
    if resets.positions:
        # Given no mask, transformers ends the attention wherever the positions restart.
        whole = {} if resets.attention else {"attention_mask": torch.ones_like(positions_BT)}
        return {"position_ids": positions_BT} | whole
    column_T = torch.arange(positions_BT.shape[1], device=positions_BT.device)
    back_TT = column_T[:, None] - column_T
    positions_B1T1, text = positions_BT[:, None, :, None], model.config.get_text_config()
    dtype = model.get_input_embeddings().weight.dtype

    def mask(layer_type: str) -> Tensor:
        """This replaces the model's own mask, so it must apply any window too."""
        reach = positions_B1T1
        if layer_type == "sliding_attention":
            reach = reach.clamp(max=text.sliding_window - 1)
        elif layer_type == "chunked_attention":
            reach = reach % text.attention_chunk_size
        return ((back_TT < 0) | (back_TT > reach)).to(dtype) * torch.finfo(torch.bfloat16).min

    windowed = getattr(text, "sliding_window", None)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention" if windowed else "full_attention"])
    return {"attention_mask": {kind: mask(kind) for kind in kinds} if len(kinds) > 1 else mask(*kinds)}
