"""Attention for one step of a left-padded batch on a CPU, which reads little of the padding.

Such a step is bound by reading the KV cache, and torch's kernel reads the columns that are masked too.
R: rows, T: columns.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rayapp.models.patching import patched

# One more call of the kernel takes as long as a thread takes to read so much.
_CALL_BYTES = 384 << 10

Run = tuple[slice, int]
"""Neighbouring rows, and the first column that any of them sees."""


def skipping_padding() -> AbstractContextManager[None]:
    """Wraps one forward pass. Any call within it has the result that it would have outside."""
    return patched("torch.nn.functional.scaled_dot_product_attention", _ByRuns())


class _ByRuns:
    def __init__(self) -> None:
        self._runs: dict[Tensor, list[Run]] = {}
        """By mask, of which a pass has one for each type of layer."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        mask, is_plain = attn_mask, not (rest or options.get("is_causal")) and len(query) == len(key)
        if (
            not is_plain
            or mask is None
            or mask.dtype != torch.bool
            or mask.shape != (len(key), 1, 1, key.shape[2])
        ):
            return scaled_dot_product_attention(query, key, value, mask, *rest, **options)
        if mask not in self._runs:
            column_bytes = key[0, :, 0].nbytes + value[0, :, 0].nbytes
            firsts_R = mask[:, 0, 0].numpy().argmax(1)
            self._runs[mask] = _runs(firsts_R, 0, _CALL_BYTES * torch.get_num_threads() / column_bytes)
        outputs = [
            scaled_dot_product_attention(
                query[rows], key[rows, :, first:], value[rows, :, first:], mask[rows, :, :, first:], **options
            )
            for rows, first in self._runs[mask]
        ]
        return torch.cat(outputs)


def _runs(firsts_R: np.ndarray, offset: int, call_columns: float) -> list[Run]:
    """Cut the rows where that skips the most columns, for as long as those take longer than a call."""
    count, first = len(firsts_R), int(firsts_R.min())
    sizes = np.arange(1, count)
    before, after = np.minimum.accumulate(firsts_R)[:-1], np.minimum.accumulate(firsts_R[::-1])[-2::-1]
    skipped = sizes * (before - first) + (count - sizes) * (after - first) if count > 1 else sizes
    if skipped.max(initial=0) <= call_columns:
        return [(slice(offset, offset + count), first)]
    cut = int(sizes[skipped.argmax()])
    return _runs(firsts_R[:cut], offset, call_columns) + _runs(firsts_R[cut:], offset + cut, call_columns)
