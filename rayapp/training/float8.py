"""The blocks' matrix products in float8, with torchao. Everything else computes as in bfloat16."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.models.autocast import in_compute_type
from rayapp.models.linear import LinearForward, features
from rayapp.models.quantized_base import product_layers

_ALIGNMENT = 16
_FIRST_CAPABILITY = (8, 9)


def require_float8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        raise UserError(
            f"train.precision: the {torch.cuda.get_device_name(device)} has no float8. "
            "It takes an L4, an H100 or a later card. Use bfloat16."
        )


def use_float8(model: Any, device: torch.device, tensor_workers: int) -> None:
    """Scales each row by itself. With one scale for a micro-batch, a token would depend on all the others."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=device.type != "cuda")
    products = Float8Linear(1, 1, device="meta", config=config).linear_mm_config
    multiply = functools.partial(_multiply, matmul_with_hp_or_float8_args, products, config)
    alignment = _ALIGNMENT * tensor_workers
    layers = [one for one in product_layers(model) if not any(width % alignment for width in features(one))]
    if not layers:
        raise UserError(
            f"train.precision: float8 takes layers whose widths are multiples of {alignment}, and this model has none."
        )
    for layer in layers:
        LinearForward.of(layer).multiply = multiply


def _multiply(
    product: Any, products: Any, config: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    tokens = in_compute_type(inputs).flatten(0, -2)
    count = tokens.shape[0]
    # The weight's gradient sums over the tokens, and the kernel takes only such multiples.
    padded = torch.nn.functional.pad(tokens, (0, 0, 0, _ALIGNMENT - (count - 1) % _ALIGNMENT - 1))
    outputs = product.apply(padded, weight.T, products, config)[:count].unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias.to(outputs.dtype)
