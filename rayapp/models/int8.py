"""W8A16: weights as int8 with a scale for each output channel, in compressed-tensors' format."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

FORMAT, FORMAT_KEY = 1, "rayapp_int8_format"
LINEAR = (torch.nn.Linear, Conv1D)


def quantize_weight(weight: Tensor, inputs_axis: int) -> tuple[Tensor, Tensor]:
    """The integers and their scales, whose product is the weight to within half a scale."""
    scale = weight.abs().amax(inputs_axis, keepdim=True).float() / 127
    scale[scale == 0] = 1
    return (weight / scale).round_().clamp_(-127, 127).to(torch.int8), scale


def inputs_axis(layer: torch.nn.Module) -> int:
    return 0 if isinstance(layer, Conv1D) else 1


def config_entries(model: Any, quantized: set[str]) -> dict[str, Any]:
    layers = {name: one for name, one in model.named_modules() if isinstance(one, LINEAR)}
    kinds = {"Conv1D" if isinstance(layers[name], Conv1D) else "Linear" for name in quantized}
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "dynamic": False}
    scheme = {"targets": sorted(kinds), "weights": weights, "format": "int-quantized"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": [name for name in layers if name not in quantized],
    }
    return {"quantization_config": settings, FORMAT_KEY: FORMAT}


def make_room(model: Any, ignored: list[str]) -> None:
    """In a model that has no weights yet, for those of `config_entries`."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LINEAR) and name not in ignored:
            model.set_submodule(name, Int8Layer(layer))


class Int8Layer(torch.nn.Module):
    weight: Tensor
    weight_scale: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias, self._turned = layer.bias, inputs_axis(layer) == 0
        channels = layer.weight[:1] if self._turned else layer.weight[:, :1]
        self.register_buffer("weight", torch.empty_like(layer.weight, dtype=torch.int8))
        self.register_buffer("weight_scale", torch.empty_like(channels, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        """The integers are exact in any float type, and scaling the outputs is less work than scaling them."""
        weight = self.weight.to(inputs.dtype)
        outputs = (inputs @ (weight if self._turned else weight.T)).mul_(self.weight_scale.view(-1))
        return outputs if self.bias is None else outputs.add_(self.bias)
