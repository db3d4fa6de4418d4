"""Causal attention within each segment of packed rows, without a mask over whole rows.

B: rows, H: heads, T: tokens in a row, D: a head's width, S: segments.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from rayapp.models.autocast import in_compute_type
from rayapp.objectives.collectives import ProcessGroup
from rayapp.objectives.packing import SharedTokens

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Any]]
"""An attention function of transformers, given queries, keys, values and a mask."""

# Before torch 2.12 the kernel takes grouped queries without being told.
_GROUPED_QUERIES = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_MAX_HEAD_DIM = 256
_BFLOAT16_TOLERANCE = 0.05


@dataclass(frozen=True)
class Segments:
    """The segments of a micro-batch. Compiled code reads only the tensors, so new lengths need no new graph."""

    lengths: Sequence[int]
    """Counted through all rows. No segment spans two rows."""
    window: int | None
    """The sliding window: the most tokens that a token attends to, itself included."""
    varlen: bool
    """Whether torch's variable-length kernel may be used."""
    cu_seqlens: Tensor
    """The cumulative lengths, from 0: on the device for that kernel, and otherwise on the host."""
    longest: Tensor
    """An empty tensor whose first dimension is the longest segment's length."""
    context: ProcessGroup
    """The workers among whom the rows are divided."""
    shared: SharedTokens | None = None

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        window: int | None,
        varlen: bool,
        device: torch.device,
        context: ProcessGroup = ProcessGroup(),
    ) -> "Segments":
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        cu_seqlens = cu_seqlens.to(device, non_blocking=True) if varlen else cu_seqlens
        longest = torch.empty(max(2, *lengths), 0, device=device)
        for changing in (cu_seqlens, longest):
            torch._dynamo.maybe_mark_dynamic(changing, 0)
        return cls(lengths, window, varlen, cu_seqlens, longest, context)


def attend_one_by_one(
    attend: Attend, qkv_BHTD: Sequence[Tensor], lengths: Sequence[int], window: int | None, is_causal: bool
) -> Tensor:
    """Returns BTHD, as transformers' attention functions do. `is_causal`: `attend` needs no causal mask."""
    pieces = (one.transpose(1, 2).flatten(0, 1).split(list(lengths)) for one in qkv_BHTD)
    outputs = []
    for length, *tensors_THD in zip(lengths, *pieces, strict=True):
        query, key, value = (one.transpose(0, 1)[None] for one in tensors_THD)
        unmasked = is_causal and length <= (window or length)
        outputs.append(attend(query, key, value, None if unmasked else _causal_mask(query, window))[0][0])
    return torch.cat(outputs).unflatten(0, (len(qkv_BHTD[0]), -1))


def _causal_mask(query_1HTD: Tensor, window: int | None) -> Tensor:
    length = query_1HTD.shape[2]
    seen_TT = torch.ones(length, length, dtype=torch.bool, device=query_1HTD.device).tril_()
    seen_TT = seen_TT.triu_(1 - window) if window else seen_TT
    mask_11TT = query_1HTD.new_full((1, 1, length, length), torch.finfo(torch.bfloat16).min)
    return mask_11TT.masked_fill_(seen_TT, 0)


def attend_in_one_operator(
    query_BHTD: Tensor, key_BHTD: Tensor, value_BHTD: Tensor, segments: Segments, scale: float | None
) -> Tensor:
    """Plain scaled dot-product attention, which a compiler takes as a single node. Returns BTHD."""
    query = in_compute_type(query_BHTD)
    dtype, width = query.dtype, query.shape[-1]
    key, value = key_BHTD.to(dtype), value_BHTD.to(dtype)
    fits_kernel = dtype == torch.bfloat16 and value.shape[-1] <= width <= _MAX_HEAD_DIM and width % 8 == 0
    if not (segments.varlen and fits_kernel):
        return _looped(query, key, value, segments.cu_seqlens, segments.window, scale)
    if value.shape[-1] < width:  # As in DeepSeek. The kernel takes one width.
        value = torch.nn.functional.pad(value, (0, width - value.shape[-1]))
    longest = segments.longest.shape[0]
    output_NHD: Any = varlen_attn(
        query.transpose(1, 2).flatten(0, 1),
        key.transpose(1, 2).flatten(0, 1),
        value.transpose(1, 2).flatten(0, 1),
        segments.cu_seqlens,
        segments.cu_seqlens,
        longest,
        longest,
        scale=scale,
        window_size=(segments.window - 1 if segments.window else -1, 0),
        **_GROUPED_QUERIES,  # type: ignore[arg-type]
    )
    return output_NHD[..., : value_BHTD.shape[-1]].unflatten(0, (query.shape[0], -1)).contiguous()


def has_varlen_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def varlen_kernel_agrees(device: torch.device) -> bool:
    """Compares the kernel's outputs and gradients with the float32 loop, with and without a window."""
    generator, lengths = torch.Generator().manual_seed(0), [1, 150, 41, 192]
    tensors = [torch.randn(2, heads, 192, 64, generator=generator).to(device) for heads in (4, 2, 2)]

    def results(dtype: torch.dtype, window: int | None) -> list[Tensor]:
        inputs = query, key, value = [one.to(dtype, copy=True).requires_grad_() for one in tensors]
        if dtype == torch.float32:
            output = _loop(query, key, value, lengths, window, 0.2)
        else:
            segments = Segments.of(lengths, window, True, device)
            output = attend_in_one_operator(query, key, value, segments, 0.2)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    try:
        return all(
            (found - expected).norm() <= _BFLOAT16_TOLERANCE * expected.norm()
            for window in (None, 5)
            for found, expected in zip(
                results(torch.bfloat16, window), results(torch.float32, window), strict=True
            )
        )
    except RuntimeError:  # This build has no such kernel for this card.
        return False


def _loop(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], window: int | None, scale: float | None
) -> Tensor:
    layer = SimpleNamespace(num_key_value_groups=query.shape[1] // key.shape[1])
    attend = functools.partial(sdpa_attention_forward, layer, scaling=scale)
    return attend_one_by_one(attend, (query, key, value), lengths, window, is_causal=True)


@torch.library.custom_op("rayapp::segment_attention", mutates_args=())
def _looped(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, window: int | None, scale: float | None
) -> Tensor:
    return _loop(query, key, value, cu_seqlens.diff().tolist(), window, scale)


@torch.library.custom_op("rayapp::segment_attention_backward", mutates_args=())
def _looped_backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    window: int | None,
    scale: float | None,
) -> list[Tensor]:
    loop = functools.partial(_loop, lengths=cu_seqlens.diff().tolist(), window=window, scale=scale)
    return [gradient.contiguous() for gradient in torch.func.vjp(loop, query, key, value)[1](d_output)]


@_looped.register_fake
def _output_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@_looped_backward.register_fake
def _gradient_shapes(d_output: Tensor, *inputs: Any) -> list[Tensor]:
    return [one.new_empty(one.shape) for one in inputs[:3]]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_looped_backward(d_output, *ctx.saved_tensors, *ctx.options), None, None, None


_looped.register_autograd(_gradients, setup_context=_keep_inputs)
