"""The forward pass of a linear layer that is divided, quantized or in float8. The layer keeps its class and names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D


class LinearForward:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.select: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]] = _whole
        """Given the weight and the bias, returns the parts that this worker multiplies by."""
        self.multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor] = torch.nn.functional.linear
        self.transposed = isinstance(layer, Conv1D)
        self.quantized = False

    @classmethod
    def of(cls, layer: Any) -> "LinearForward":
        """Takes over the layer's `forward`, unless one has already."""
        if not isinstance(layer.forward, cls):
            layer.forward = cls(layer)
        return layer.forward

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self.select(self._layer.weight, self._layer.bias)
        return self.multiply(inputs, weight.T if self.transposed else weight, bias)


def features(layer: Any) -> tuple[int, int]:
    """The widths of the layer's input and output, whatever its weight now holds."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _whole(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight, bias
