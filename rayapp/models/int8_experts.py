"""Experts in an int8 model's files, in the layouts that transformers reads. In memory they are floats."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OFFSET = 128
_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.down_proj\.weight")


def packed(key: str, weight: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """Four weights to an int32, the only form in which transformers stacks quantized experts."""
    unsigned = torch.nn.functional.pad(weight.view(torch.uint8) ^ _OFFSET, (0, -weight.shape[1] % 4))
    shape = torch.tensor(weight.shape)
    return {f"{key}_packed": unsigned.view(torch.int32), f"{key}_scale": scale, f"{key}_shape": shape}


def is_llama4_stack(model: Any, name: str) -> bool:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Llama4TextExperts"


def llama4_layers(key: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """In a quantized Llama 4, transformers makes three linear layers of each expert."""
    owner, _, name = key.rpartition(".")
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    for number, matrix in enumerate(stack):
        for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
            yield f"{owner}.{number}.{part}.weight", weight.contiguous()


def with_float_experts(tensors: dict[str, Any], llama4: bool) -> dict[str, Any]:
    """As the files of the original had them."""
    for key in [key.removesuffix("_packed") for key in tensors if key.endswith(".weight_packed")]:
        tensors[key] = _Packed(*(tensors.pop(f"{key}_{part}") for part in ("packed", "scale", "shape")))
    counts = Counter(found[1] for found in map(_LLAMA4_EXPERT.fullmatch, tensors) if found) if llama4 else {}
    for owner, count in counts.items():
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            keys = [[f"{owner}.{number}.{part}.weight" for part in parts] for number in range(count)]
            layers = [[(tensors.pop(key), tensors.pop(f"{key}_scale", 1)) for key in some] for some in keys]
            tensors[f"{owner}.{name}"] = _Llama4Stack(layers)
    return tensors


# transformers reads a tensor by slicing it, so each of these is in float32 only once its turn has come.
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
    """The weights and scales of each one's layers."""

    def __getitem__(self, _: Any) -> Tensor:
        return torch.stack([torch.cat([weight * scale for weight, scale in one]).T for one in self.experts])
