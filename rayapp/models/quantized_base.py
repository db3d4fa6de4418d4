"""Holds the frozen linear layers of a LoRA run in NF4 or int8 (QLoRA, Dettmers et al., 2023), with bitsandbytes.

A weight becomes one matrix of bytes. Each row is a run of blocks, and each block its codes and then its scale, so
FSDP and tensor parallelism divide it like any other. The bytes are viewed as the run's float type, since some models
cast their activations to a weight's type. O: outputs, I: inputs, K: blocks, Y: bytes.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from rayapp.models import build, experts
from rayapp.models.autocast import in_compute_type
from rayapp.models.linear import LinearForward, features

BLOCK = 64
_CODE_BYTES = {"nf4": BLOCK // 2, "int8": BLOCK}
_SCALE_BYTES = 4


def product_layers(model: Any) -> list[Any]:
    """The blocks' plain linear layers. Routers are left out, since rounding would send tokens to other experts."""
    routing = {module for router in experts.routers(model) for module in router.module.modules()}
    return [
        layer
        for name, layer in build.linear_layers(model).items()
        if build.is_plain_linear(layer) and layer not in routing and ".lora_" not in name
    ]


def quantizable_layers(model: Any) -> list[Any]:
    """Leaves out the layers of Mamba's mixers, which read their weights directly."""
    mixers = (module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D"))
    read_directly = {layer for mixer in mixers for layer in mixer.modules()}
    return [layer for layer in product_layers(model) if layer not in read_directly]


def quantized_weights(model: Any) -> dict[Tensor, int]:
    """Each with the number of parameters that it stands for."""
    layers = (layer for layer in model.modules() if getattr(layer.forward, "quantized", False))
    return {layer.weight: math.prod(features(layer)) for layer in layers}


def quantized_bytes(layer: Any, kind: str) -> int:
    inputs, outputs = features(layer)
    return outputs * -(-inputs // BLOCK) * (_CODE_BYTES[kind] + _SCALE_BYTES)


@torch.no_grad()
def quantize_layer(layer: Any, kind: str, device: torch.device, dtype: torch.dtype) -> None:
    """`dtype` must be the one that FSDP gathers in, or it would round the bytes."""
    import bitsandbytes  # noqa: F401 (registers its operators)

    forward = LinearForward.of(layer)
    weight_OI = (layer.weight.T if forward.transposed else layer.weight).to(device)
    blocks = (
        torch.nn.functional.pad(weight_OI, (0, -weight_OI.shape[1] % BLOCK)).reshape(-1, BLOCK).contiguous()
    )
    if kind == "nf4":
        codes, scales_K = torch.ops.bitsandbytes.quantize_4bit(blocks, BLOCK, "nf4", torch.uint8)
    else:
        codes, scales_K, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(blocks.half())
    parts = [one.contiguous().view(torch.uint8).view(len(blocks), -1) for one in (codes, scales_K.float())]
    layer.weight = torch.nn.Parameter(
        torch.cat(parts, 1).view(len(weight_OI), -1).view(dtype), requires_grad=False
    )
    forward.multiply, forward.transposed = functools.partial(_multiply, kind), False
    forward.quantized = True


def dequantized(packed_OY: Tensor, kind: str, inputs: int, dtype: torch.dtype) -> Tensor:
    size = _CODE_BYTES[kind]
    blocks_KY = packed_OY.view(torch.uint8).view(-1, size + _SCALE_BYTES)
    codes_KY, scales_K = (
        blocks_KY[:, :size].contiguous(),
        blocks_KY[:, size:].flatten().clone().view(torch.float32),
    )
    if kind == "nf4":
        shape = [len(blocks_KY), BLOCK]
        values = torch.ops.bitsandbytes.dequantize_4bit(codes_KY, scales_K, BLOCK, "nf4", shape, dtype)
    else:
        values = torch.ops.bitsandbytes.int8_vectorwise_dequant(codes_KY.view(torch.int8), scales_K).to(dtype)
    return values.view(len(packed_OY), -1)[:, :inputs]


def _multiply(kind: str, inputs: Tensor, packed_OY: Tensor, bias: Tensor | None) -> Tensor:
    outputs = _Product.apply(in_compute_type(inputs), packed_OY, kind)
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """Dequantizes again in the backward pass. Autograd would keep every layer's weight until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed_OY: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(packed_OY)
        ctx.kind, ctx.inputs = kind, inputs.shape[-1]
        return torch.nn.functional.linear(inputs, dequantized(packed_OY, kind, ctx.inputs, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (packed_OY,) = ctx.saved_tensors
        return gradient @ dequantized(packed_OY, ctx.kind, ctx.inputs, gradient.dtype), None, None
