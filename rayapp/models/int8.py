"""W8A16: int8 weights with a scale for each output channel, in compressed-tensors' format.

Experts are int8 only in the files, in the layouts that transformers reads. In memory they are floats.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

FORMAT, FORMAT_KEY = 2, "rayapp_int8_format"
"""Format 2 adds the layouts of experts. A model that needs none is written as format 1."""
LINEAR = (torch.nn.Linear, Conv1D)
_OFFSET = 128
# An embedding bag reads the weights once per row. For more rows, converting them to float is faster.
_MAX_BAG_ROWS = 8
_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.down_proj\.weight")


def quantize_weight(weight: Tensor, inputs_axis: int) -> tuple[Tensor, Tensor]:
    """Returns integers and scales whose product is the weight, to within half a scale."""
    scale = weight.abs().amax(inputs_axis, keepdim=True).float() / 127
    scale[scale == 0] = 1
    return (weight / scale).round_().clamp_(-127, 127).to(torch.int8), scale


def inputs_axis(layer: torch.nn.Module) -> int:
    return 0 if isinstance(layer, Conv1D) else 1


def config_entries(
    model: Any, quantized: set[str], packed: bool, float_experts: list[str] | None
) -> dict[str, Any]:
    """The keys to add to config.json. `float_experts` lists a Llama 4's unquantized expert layers."""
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


def insert_int8_layers(model: Any, ignored: list[str]) -> None:
    """Replaces the linear layers of a model whose weights are not loaded yet."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LINEAR) and name not in ignored:
            model.set_submodule(name, Int8Layer(layer))


class Int8Layer(torch.nn.Module):
    weight: Tensor
    weight_scale: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias, self.transposed = layer.bias, inputs_axis(layer) == 0
        channels = layer.weight[:1] if self.transposed else layer.weight[:, :1]
        self.register_buffer("weight", torch.empty_like(layer.weight, dtype=torch.int8))
        self.register_buffer("weight_scale", torch.empty_like(channels, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        """Int8 values are exact in any float type, and scaling the outputs is cheaper than scaling them."""
        weight = self.weight.to(inputs.dtype)
        outputs = (inputs @ (weight if self.transposed else weight.T)).mul_(self.weight_scale.view(-1))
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
        unsigned = (layer.weight if layer.transposed else layer.weight.T).view(torch.uint8) ^ _OFFSET
        ending = torch.tensor([1.0, -_OFFSET]).view(torch.uint8).expand(len(unsigned), -1)
        self.bias = layer.bias
        self.register_buffer("weight", torch.cat([unsigned, ending], 1).contiguous())
        self.register_buffer("weight_scale", layer.weight_scale.flatten())

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, len(self.weight))
        if 0 < len(rows) <= _MAX_BAG_ROWS:
            outputs = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.weight, *_bags(*rows.shape), per_sample_weights=rows.contiguous().view(-1)
            )
        else:
            floats = self.weight[:, : len(self.weight_scale)].float()
            outputs = (rows @ floats).sub_(rows.sum(1, keepdim=True), alpha=_OFFSET)
        outputs = outputs.mul_(self.weight_scale).view(*inputs.shape[:-1], len(self.weight_scale))
        return outputs if self.bias is None else outputs.add_(self.bias)


@functools.lru_cache(maxsize=256)
def _bags(rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    return torch.arange(inputs).repeat(rows), torch.arange(rows) * inputs


def pack_int32(key: str, weight: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """Packs four weights into each int32, the only form in which transformers stacks quantized experts."""
    unsigned = torch.nn.functional.pad(weight.view(torch.uint8) ^ _OFFSET, (0, -weight.shape[1] % 4))
    shape = torch.tensor(weight.shape)
    return {f"{key}_packed": unsigned.view(torch.int32), f"{key}_scale": scale, f"{key}_shape": shape}


def is_llama4_stack(model: Any, name: str) -> bool:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Llama4TextExperts"


def llama4_layers(key: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits a stack into the linear layers that transformers gives each expert of a quantized Llama 4."""
    owner, _, name = key.rpartition(".")
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    for number, matrix in enumerate(stack):
        for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
            yield f"{owner}.{number}.{part}.weight", weight.contiguous()


def dequantize_experts(tensors: dict[str, Any], llama4: bool) -> None:
    """Replaces the experts' int8 tensors with lazy float ones, under the original model's keys."""
    for key in [key.removesuffix("_packed") for key in tensors if key.endswith(".weight_packed")]:
        tensors[key] = _Packed(*(tensors.pop(f"{key}_{part}") for part in ("packed", "scale", "shape")))
    counts = Counter(found[1] for found in map(_LLAMA4_EXPERT.fullmatch, tensors) if found) if llama4 else {}
    for owner, count in counts.items():
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            keys = [[f"{owner}.{number}.{part}.weight" for part in parts] for number in range(count)]
            layers = [[(tensors.pop(key), tensors.pop(f"{key}_scale", 1)) for key in some] for some in keys]
            tensors[f"{owner}.{name}"] = _Llama4Stack(layers)


# transformers reads a tensor by slicing it, so these two become float32 only when they are read.
@dataclass(frozen=True)
class _Packed:
    packed: Tensor
    scale: Tensor
    size: Tensor

    def __getitem__(self, _: Any) -> Tensor:
        return (self.packed.view(torch.uint8) ^ _OFFSET).view(torch.int8)[:, : int(self.size[1])] * self.scale


@dataclass(frozen=True)
class _Llama4Stack:
    experts: list[list[tuple[Tensor, Any]]]
    """The weight and scale of each layer of each expert."""

    def __getitem__(self, _: Any) -> Tensor:
        return torch.stack([torch.cat([weight * scale for weight, scale in one]).T for one in self.experts])
