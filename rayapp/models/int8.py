"""Weights of 8 or 4 bits in files, as compressed-tensors' `pack-quantized`. O: outputs, I: inputs, B: bytes.

Experts are integers only in the files, in the layouts that transformers reads. In memory they are floats.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rayapp.models.key_mapping import map_keys
from rayapp.models.rounding import Scheme, scaled

FORMAT, FORMAT_KEY = 3, "rayapp_int8_format"
"""Formats 1 and 2 hold plain int8 with a scale for each channel, and 2 packs only its experts."""
LINEAR = (torch.nn.Linear, Conv1D)
_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.down_proj\.weight")


def weight_shape(layer: Any) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def needs_dequantizing(meta_model: Any, quantized: set[str]) -> bool:
    """Whether transformers must unpack the layers as it loads them, because it reads their `weight`, as in Mamba."""
    probe = copy.deepcopy(meta_model)
    for name, module in probe.named_modules():
        module._is_hf_initialized = False
        if name in quantized and not isinstance(module, Conv1D):
            del module.weight
    try:
        probe.initialize_weights()
    except AttributeError:
        return True
    return False


def config_entries(
    model: Any, scheme: Scheme, quantized: set[str], in_float: Iterable[str], dequantize: bool
) -> dict[str, Any]:
    """The keys to add to config.json. `in_float` has the stored names of the unquantized matrices.

    vLLM goes by those, and has linear layers where transformers has none, such as routers.
    """
    layers = {name: one for name, one in model.named_modules() if isinstance(one, LINEAR)}
    kinds = {"Conv1D" if isinstance(layers[name], Conv1D) else "Linear" for name in quantized}
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group" if scheme.group_size else "channel", "group_size": scheme.group_size}
    group = {"targets": sorted(kinds) or ["Linear"], "weights": weights, "format": "pack-quantized"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted({*layers, *in_float} - quantized),
    }
    settings |= {"dequantize": True} if dequantize else {}
    return {"quantization_config": settings, FORMAT_KEY: FORMAT}


def scheme_in(quantization_config: dict[str, Any]) -> Scheme:
    weights = quantization_config["config_groups"]["group_0"]["weights"]
    return Scheme(weights["num_bits"], weights.get("group_size"))


def to_bytes(integers_OI: Tensor, scheme: Scheme) -> Tensor:
    """Adds the offset, puts the first of two 4-bit values in the low half, and pads rows to whole int32s."""
    unsigned = integers_OI.view(torch.uint8) + scheme.offset  # It wraps around.
    unsigned = torch.nn.functional.pad(unsigned, (0, -unsigned.shape[1] % (32 // scheme.bits)))
    return (unsigned if scheme.bits == 8 else unsigned[:, ::2] | unsigned[:, 1::2] << 4).contiguous()


def from_bytes(bytes_OB: Tensor, scheme: Scheme, inputs: int) -> Tensor:
    unsigned = bytes_OB if scheme.bits == 8 else torch.stack([bytes_OB & 15, bytes_OB >> 4], 2).flatten(1)
    return (unsigned[:, :inputs] - scheme.offset).view(torch.int8)


def stored_tensors(
    key: str, integers_OI: Tensor, scale: Tensor, scheme: Scheme, conv1d: bool = False
) -> dict[str, Tensor]:
    """A Conv1D keeps its key, so that transformers refuses its shape. Without that key, it would draw random weights."""
    packed, shape = to_bytes(integers_OI, scheme).view(torch.int32), torch.tensor(integers_OI.shape)
    return {
        key if conv1d else f"{key}_packed": packed,
        f"{key}_scale": scale.contiguous(),
        f"{key}_shape": shape,
    }


def is_llama4_stack(model: Any, name: str) -> bool:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Llama4TextExperts"


def llama4_layers(key: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits a stack into the linear layers that transformers gives each expert of a quantized Llama 4."""
    owner, _, name = key.rpartition(".")
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    for number, matrix in enumerate(stack):
        for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
            yield f"{owner}.{number}.{part}.weight", weight.contiguous()


def prepare_tensors(tensors: dict[str, Any], model: Any, scheme: Scheme) -> None:
    """Changes stored tensors of any format into bytes for linear layers, and into lazy floats for experts."""
    keys = [key.removesuffix("_scale") for key in tensors if key.endswith(".weight_scale")]
    linear = {f"{name}.weight" for name, one in model.named_modules() if isinstance(one, LINEAR)}
    for key, target in map_keys(model, keys).items():
        if key in tensors and f"{key}_shape" in tensors:
            tensors[f"{key}_packed"] = tensors.pop(key)
        elif key in tensors:
            _pack_plain(tensors, key, scheme)
        if not {f"{key}_packed", f"{key}_shape"} <= tensors.keys():
            continue  # Loading reports it as missing.
        packed, shape = tensors.pop(f"{key}_packed").view(torch.uint8), tensors.pop(f"{key}_shape")
        if linear.intersection(target.names):
            tensors[key] = packed
        else:
            tensors[key] = _Expert(packed, tensors.pop(f"{key}_scale"), scheme, int(shape[1]))
    if "llama4" in model.config.model_type:
        _stack_llama4_experts(tensors)


def _pack_plain(tensors: dict[str, Any], key: str, scheme: Scheme) -> None:
    integers, scale = tensors.pop(key), tensors[f"{key}_scale"]
    if len(scale) != len(integers):  # A Conv1D's weight has a row for each input.
        integers, scale = integers.T, scale.T
    tensors.update(stored_tensors(key, integers, scale, scheme))


def _stack_llama4_experts(tensors: dict[str, Any]) -> None:
    counts = Counter(found[1] for found in map(_LLAMA4_EXPERT.fullmatch, tensors) if found)
    for owner, count in counts.items():
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            keys = [[f"{owner}.{number}.{part}.weight" for part in parts] for number in range(count)]
            tensors[f"{owner}.{name}"] = _Llama4Stack([[tensors.pop(key) for key in some] for some in keys])


# transformers reads a tensor by slicing it, so these two become float32 only when they are read.
@dataclass(frozen=True)
class _Expert:
    packed: Tensor
    scale: Tensor
    scheme: Scheme
    inputs: int

    def __getitem__(self, _: Any) -> Tensor:
        return scaled(from_bytes(self.packed, self.scheme, self.inputs), self.scale.float())


@dataclass(frozen=True)
class _Llama4Stack:
    experts: list[list[Any]]
    """The weights of each expert's layers."""

    def __getitem__(self, _: Any) -> Tensor:
        return torch.stack([torch.cat([weight[:] for weight in one]).T for one in self.experts])
