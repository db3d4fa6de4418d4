"""Handles position encodings under which a sequence would depend on the others in its micro-batch.

B: rows, T: tokens in a row.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def sparse_attention_top_k(config: Any) -> int:
    """The length above which sparse attention picks keys by top-k, whose ties depend on the row's width."""
    text, keys = config.get_text_config(), ("index_topk", "indexer_budget", "keep_window_size")
    return min(getattr(text, key, None) or sys.maxsize for key in keys)


def max_shared_row_length(config: Any, masked: bool = False) -> int:
    """The widest row in which a sequence may start at any column. `masked` rows are packed under one mask.

    In wider rows, some architectures scale or cut attention by a token's column, whatever its position id.
    """
    text, limits = config.get_text_config(), [sparse_attention_top_k(config)]
    if getattr(text, "attn_temperature_tuning", False):  # Llama 4
        limits.append(text.floor_scale - 1)
    limits.append(getattr(text, "log_scaling_n_floor", None) or sys.maxsize)  # Inkling
    layer_types = getattr(text, "layer_types", None) or ()
    if "indexed_attention" in layer_types and hasattr(text, "index_topk_blocks"):
        limits.append(text.index_block_size * text.index_topk_blocks)  # MiniMax M3
    if masked:
        limits.append(getattr(text, "attention_chunk_size", None) or sys.maxsize)
    return max(1, min(limits))


class ScaledRotary:
    """Gives each sequence the RoPE frequencies of its own length.

    LongRoPE and dynamic NTK choose them by the micro-batch's longest sequence, and NTK keeps them afterwards.
    """

    def __init__(self, model: Any) -> None:
        self._modules: set[Any] = set()
        self._switches: list[int] = []
        self._dynamic: list[int] = []
        for module in model.modules():
            kinds = getattr(module, "rope_type", None)
            for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
                if not kind:
                    continue
                settings = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
                settings = settings.get(layer_type) or settings
                if "dynamic" in kind:
                    self._dynamic.append(module.config.max_position_embeddings)
                elif kind == "longrope" or (kind != "default" and "long_mscale" in settings):
                    self._switches.append(settings["original_max_position_embeddings"])
                else:
                    continue
                self._modules.add(module)

    @property
    def short_length(self) -> int:
        """The length up to which all sequences have the same frequencies."""
        return min([sys.maxsize, *self._switches, *self._dynamic])

    def switches_at(self, lengths: np.ndarray) -> bool:
        """Whether a sequence that has just grown to its length takes LongRoPE's long factors from now on."""
        return bool(np.isin(lengths - 1, self._switches).any())

    @contextmanager
    def of(self, lengths_BT: np.ndarray) -> Iterator[None]:
        """Wraps one forward pass. `lengths_BT` holds the length of each token's sequence."""
        with ExitStack() as stack:
            for module in self._modules:
                hook = functools.partial(self._by_length, lengths_BT)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _by_length(
        self, lengths_BT: np.ndarray, module: Any, arguments: tuple[Any, ...], options: dict[str, Any], _: Any
    ) -> Any:
        hidden, *rest = arguments or [options["x"]]
        positions = rest.pop(0) if rest else options["position_ids"]
        options = {key: value for key, value in options.items() if key not in ("x", "position_ids")}
        # With M-RoPE they have a further, leading dimension.
        positions = positions.expand(*positions.shape[:-2], *lengths_BT.shape).flatten(-2)[..., None, :]
        lengths = np.maximum(lengths_BT.ravel(), self.short_length)
        if not self._dynamic:
            lengths = np.where(lengths > max(self._switches), lengths.max(), lengths)
        order = np.argsort(lengths, kind="stable")
        distinct, counts = np.unique(lengths, return_counts=True)
        sorted_positions = positions.index_select(-1, torch.from_numpy(order).to(positions.device))
        pieces = []
        for length, some in zip(distinct.tolist(), sorted_positions.split(counts.tolist(), -1), strict=True):
            # One more position tells the module the length. Padding may lie beyond it.
            some = torch.nn.functional.pad(some.clamp(max=length - 1), (0, 1), value=length - 1)
            if self._dynamic:  # A short input resets its cached frequencies.
                module.forward(hidden, torch.zeros_like(some[..., :1]), *rest, **options)
            pieces.append(module.forward(hidden, some, *rest, **options))
        places = torch.from_numpy(np.argsort(order)).to(positions.device)

        def joined(parts: Any) -> Tensor:
            whole = torch.cat([part[..., 0, :-1, :] for part in parts], -2)
            return whole.index_select(-2, places.to(whole.device)).unflatten(-2, lengths_BT.shape)

        return (
            joined(pieces) if isinstance(pieces[0], Tensor) else tuple(map(joined, zip(*pieces, strict=True)))
        )
