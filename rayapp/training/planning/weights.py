"""What the formulas for memory and traffic need to know of each weight."""

from typing import Any, NamedTuple

import torch

from rayapp.models import build
from rayapp.models.quantized_base import quantizable_layers, quantized_bytes
from rayapp.recipe import Recipe
from rayapp.training.layout import ParallelLayout
from rayapp.training.optimizer import eight_bit_weights
from rayapp.training.parallel_plan import ParallelPlan


class Weight(NamedTuple):
    shape: torch.Size
    kind: str
    """A key of `ParallelLayout.parts`."""
    trained: bool
    bytes_each: float
    """As it is held."""
    matrix: bool
    """Whether Muon would take it."""
    eight_bit: bool
    """Whether `adamw8bit` would keep its moments in 8 bits."""

    @property
    def size(self) -> int:
        return self.shape.numel()


def describe_weights(
    model: Any, plan: ParallelPlan, layout: ParallelLayout, recipe: Recipe, dtype: torch.dtype
) -> list[Weight]:
    """`model` is whole and not quantized, and has its adapters."""
    kinds, quantization = {}, recipe.model.quantization
    for block in build.blocks(model):
        for name in plan.linear_layers(block) if layout.tensor > 1 else ():
            kinds[block.get_submodule(name).weight] = "tensor"
        for name in plan.experts(block) if layout.expert > 1 else ():
            stacks = block.get_submodule(name).named_parameters()
            kinds |= {weight: "expert" for name, weight in stacks if "lora_" not in name}
    quantized = {
        layer.weight: quantized_bytes(layer, quantization) / layer.weight.numel()
        for layer in quantizable_layers(model)
        if quantization
    }
    matrices, eight_bit = set(build.hidden_matrices(model)), set(eight_bit_weights(model))
    return [
        Weight(
            weight.shape,
            kinds.get(weight, "whole"),
            weight.requires_grad,
            4 if weight.requires_grad else quantized.get(weight, dtype.itemsize),
            weight in matrices,
            weight in eight_bit,
        )
        for weight in model.parameters()
    ]
