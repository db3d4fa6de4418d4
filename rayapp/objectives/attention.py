"""Attention for one packed passage at a time. A CPU would otherwise compute all that the mask then hides."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


@dataclass
class Segments:
    """Given to a model as `segments=`, which transformers hands on to the attention function."""

    lengths: list[list[int]]
    """In each row, adding up to its width."""
    honoured: bool = False


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    segments: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    plain = mask is not None and mask.dtype == torch.bool and query.shape[2] == key.shape[2]
    if segments is None or mask is None or not plain or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, *arguments, **options)
    segments.honoured = True
    rows = []
    for row, (lengths, *tensors) in enumerate(
        zip(segments.lengths, query.split(1), key.split(1), value.split(1), strict=True)
    ):
        outputs, edges = [], itertools.pairwise([0, *itertools.accumulate(lengths)])
        for (start, end), *own in zip(edges, *(one.split(lengths, 2) for one in tensors), strict=True):
            # If its last token sees its first, no window applies, and the quicker causal kernel serves.
            block = None if mask[row, 0, end - 1, start] else mask[row : row + 1, :, start:end, start:end]
            outputs.append(sdpa_attention_forward(module, *own, block, *arguments, **options)[0])
        rows.append(torch.cat(outputs, 1))
    return rows[0] if len(rows) == 1 else torch.cat(rows), None


# Under the stock name, which models test for. Without `segments` it is the stock function.
AttentionInterface.register("sdpa", _attend)
