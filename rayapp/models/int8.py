"""W8A16: weights as int8 with a scale for each output channel, in compressed-tensors' format."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

FORMAT, FORMAT_KEY = 2, "rayapp_int8_format"
"""It adds the layouts of experts. A model that needs none is written as format 1."""
LINEAR = (torch.nn.Linear, Conv1D)
_OFFSET = 128
# A bag reads the weights again for each row. For more, widening it once is quicker.
_MOST_ROWS_IN_A_BAG = 8


def quantize_weight(weight: Tensor, inputs_axis: int) -> tuple[Tensor, Tensor]:
    """The integers and their scales, whose product is the weight to within half a scale."""
    scale = weight.abs().amax(inputs_axis, keepdim=True).float() / 127
    scale[scale == 0] = 1
    return (weight / scale).round_().clamp_(-127, 127).to(torch.int8), scale


def inputs_axis(layer: torch.nn.Module) -> int:
    return 0 if isinstance(layer, Conv1D) else 1


def config_entries(
    model: Any, quantized: set[str], packed: bool, float_experts: list[str] | None
) -> dict[str, Any]:
    """`float_experts` is for a Llama 4, and names those layers of its experts that are not quantized."""
    layers = {name: one for name, one in model.named_modules() if isinstance(one, LINEAR)}
    kinds = {"Conv1D" if isinstance(layers[name], Conv1D) else "Linear" for name in quantized}
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "dynamic": False}
    scheme = {"targets": sorted(kinds) or ["Linear"], "weights": weights, "format": "int-quantized"}
    groups = {"group_0": scheme}
    if packed:
        groups["group_1"] = scheme | {"targets": [r"re:.*experts\.\d+\..*"], "format": "pack-quantized"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if packed else "int-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name in layers if name not in quantized] + (float_experts or []),
    }
    return {"quantization_config": settings, FORMAT_KEY: FORMAT if packed or float_experts is not None else 1}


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
        self.bias, self.turned = layer.bias, inputs_axis(layer) == 0
        channels = layer.weight[:1] if self.turned else layer.weight[:, :1]
        self.register_buffer("weight", torch.empty_like(layer.weight, dtype=torch.int8))
        self.register_buffer("weight_scale", torch.empty_like(channels, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        """The integers are exact in any float type, and scaling the outputs is less work than scaling them."""
        weight = self.weight.to(inputs.dtype)
        outputs = (inputs @ (weight if self.turned else weight.T)).mul_(self.weight_scale.view(-1))
        return outputs if self.bias is None else outputs.add_(self.bias)


def pack_for_cpu(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, Int8Layer)]:
        model.set_submodule(name, PackedLayer(model.get_submodule(name)))


class PackedLayer(torch.nn.Module):
    """For float32 on a CPU, where torch's only quick product of floats and bytes is its quantized embedding bag.

    `weight` has a row for each input: its weights plus 128, then the bag's scale and offset as float32.
    """

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        unsigned = (layer.weight if layer.turned else layer.weight.T).view(torch.uint8) ^ _OFFSET
        ending = torch.tensor([1.0, -_OFFSET]).view(torch.uint8).expand(len(unsigned), -1)
        self.bias = layer.bias
        self.register_buffer("weight", torch.cat([unsigned, ending], 1).contiguous())
        self.register_buffer("weight_scale", layer.weight_scale.flatten())

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, len(self.weight))
        if 0 < len(rows) <= _MOST_ROWS_IN_A_BAG:
            outputs = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.weight, *_bags(*rows.shape), per_sample_weights=rows.contiguous().view(-1)
            )
        else:
            widened = self.weight[:, : len(self.weight_scale)].float()
            outputs = (rows @ widened).sub_(rows.sum(1, keepdim=True), alpha=_OFFSET)
        outputs = outputs.mul_(self.weight_scale).view(*inputs.shape[:-1], len(self.weight_scale))
        return outputs if self.bias is None else outputs.add_(self.bias)


@functools.lru_cache(maxsize=256)
def _bags(rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    return torch.arange(inputs).repeat(rows), torch.arange(rows) * inputs
