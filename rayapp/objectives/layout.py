"""Sequences side by side in the rows of one pass. S: sequences."""

from collections.abc import Sequence

import numpy as np

from rayapp.data.examples.packing import pack
from rayapp.objectives.language import Inputs


def rows_for(lengths_S: np.ndarray, capacity: int) -> np.ndarray:
    """Each sequence's row. One that exceeds the capacity has a row to itself."""
    return pack(np.minimum(lengths_S, capacity), capacity)


def side_by_side(
    sequences: Sequence[np.ndarray], row_S: np.ndarray, segmented: bool
) -> tuple[Inputs, np.ndarray]:
    """With where each sequence starts, counted through all rows."""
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
