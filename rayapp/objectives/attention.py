"""Registers an attention implementation with transformers that keeps the segments of packed rows apart.

It has names of its own, and calls the stock function wherever no segments are given.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from rayapp.models.build import blocks
from rayapp.objectives.collectives import ProcessGroup
from rayapp.objectives.context_parallel import own_heads, to_spans, to_whole_rows
from rayapp.objectives.packing import SharedTokens
from rayapp.objectives.segments import Segments, attend_in_one_operator, attend_one_by_one


@dataclass
class Packing:
    lengths: Sequence[int]
    varlen: bool
    context: ProcessGroup
    shared: SharedTokens | None
    used: bool = False
    """Whether the model has asked for segments in place of a mask."""


_packing: ContextVar[Packing | None] = ContextVar("packing", default=None)


@contextmanager
def packed(
    lengths: Sequence[int] | None,
    varlen: bool = False,
    context: ProcessGroup = ProcessGroup(),
    shared: SharedTokens | None = None,
) -> Iterator[Packing | None]:
    """Forward passes within this context attend by segments of these lengths, counted through all rows."""
    token = _packing.set(None if lengths is None else Packing(lengths, varlen, context, shared))
    try:
        yield _packing.get()
    finally:
        _packing.reset(token)


def use_segments(model: Any, works: Callable[[], bool]) -> bool:
    """Switches the model to attention by segments, and back unless it then `works`. Returns whether it did."""
    config = model.config.get_text_config()
    stock = config._attn_implementation
    function = {"sdpa": sdpa_attention_forward, "eager": _eager_function(model)}.get(stock)
    if function is None:
        return False
    name = f"rayapp_{model.config.model_type}_eager" if stock == "eager" else "rayapp_sdpa"
    if name not in AttentionInterface():
        AttentionInterface.register(name, functools.partial(_attend, function))
        AttentionMaskInterface.register(name, functools.partial(_mask, AttentionMaskInterface()[stock]))
    config._attn_implementation = name
    if not (switched := works()):
        config._attn_implementation = stock
    return switched


def _eager_function(model: Any) -> Callable[..., Any] | None:
    """The architecture's own eager attention, which implements its soft caps and sinks."""
    files = (sys.modules[kind.__module__] for block in blocks(model)[:1] for kind in type(block).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def _mask(stock: Callable[..., Any], **given: Any) -> Any:
    """Replaces transformers' mask function. What it returns reaches `_attend` as the mask."""
    # `use_vmap` means that the model adds a mask pattern of its own.
    if not (packing := _packing.get()) or given.get("use_vmap"):
        return stock(**given)
    packing.used, lengths, window = True, packing.lengths, given.get("local_size")
    if window and window == getattr(given.get("config"), "attention_chunk_size", None):
        lengths = [min(window, length - start) for length in lengths for start in range(0, length, window)]
        window = None
    segments = Segments.of(lengths, window, packing.varlen, given["device"], packing.context)
    return replace(segments, shared=packing.shared)


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Segments | None,
    *arguments: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    if not isinstance(attention_mask, Segments):
        return stock(module, query, key, value, attention_mask, *arguments, **options)
    segments, sdpa = attention_mask, stock is sdpa_attention_forward
    plain = sdpa and not arguments and not options.get("dropout") and options.get("position_bias") is None
    divided = segments.context.size > 1
    if divided:
        query, key, value = to_whole_rows(query, key, value, segments.context)
    if segments.shared is not None:
        query, key, value = (one.index_select(2, segments.shared.place_N) for one in (query, key, value))
    if plain and (segments.varlen or torch.compiler.is_compiling()):
        output = attend_in_one_operator(query, key, value, segments, options.get("scaling"))
    else:
        output = _attend_eagerly(stock, module, (query, key, value), segments, arguments, options)
    if segments.shared is not None:
        output = output.index_select(1, segments.shared.kept_K)
    return to_spans(output, segments.context) if divided else output, None


@torch.compiler.disable
def _attend_eagerly(
    stock: Callable[..., Any], module: Any, qkv: Any, segments: Segments, arguments: Any, options: Any
) -> Tensor:
    if segments.context.size > 1:
        module = own_heads(module, qkv[0], qkv[1], segments.context)

    def attend(*tensors: Tensor | None) -> Any:
        return stock(module, *tensors, *arguments, **options)

    sdpa = stock is sdpa_attention_forward
    return attend_one_by_one(attend, qkv, segments.lengths, segments.window, is_causal=sdpa)
