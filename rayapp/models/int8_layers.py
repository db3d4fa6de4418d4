"""Linear layers whose weights stay in 8 or 4 bits in memory. R: rows, O: outputs, I: inputs, G: groups."""

import functools
from typing import Any

import torch
from torch import Tensor

from rayapp.models import int8
from rayapp.models.rounding import Scheme, scaled

# An embedding bag reads the weights once per row. For more rows, converting them to float is faster.
_MAX_BAG_ROWS = 8


def insert_int8_layers(model: Any, settings: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Fits a model whose weights are not loaded yet, and its stored `tensors`, to each other."""
    scheme, ignored = int8.scheme_in(settings), set(settings["ignore"])
    int8.prepare_tensors(tensors, model, scheme)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, int8.LINEAR) and name not in ignored:
            model.set_submodule(name, Int8Layer(layer, scheme))


class Int8Layer(torch.nn.Module):
    """`weight` holds the bytes of the files."""

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, layer: Any, scheme: Scheme) -> None:
        super().__init__()
        outputs, self.inputs = int8.weight_shape(layer)
        self.bias, self.scheme = layer.bias, scheme
        width, groups = (
            -(-self.inputs * scheme.bits // 32) * 4,
            self.inputs // (scheme.group_size or self.inputs),
        )
        self.register_buffer("weight", layer.weight.new_empty(outputs, width, dtype=torch.uint8))
        self.register_buffer("weight_scale", layer.weight.new_empty(outputs, groups, dtype=torch.float32))

    def integers(self) -> Tensor:
        return int8.from_bytes(self.weight, self.scheme, self.inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scheme.group_size:
            outputs = inputs @ scaled(self.integers(), self.weight_scale.to(inputs.dtype)).T
        else:  # The integers are exact in any float type, and a channel's scale is so only in float32.
            outputs = (inputs @ self.integers().to(inputs.dtype).T).mul_(self.weight_scale.view(-1))
        return outputs if self.bias is None else outputs.add_(self.bias)


def pack_for_cpu(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, Int8Layer)]:
        model.set_submodule(name, PackedLayer(model.get_submodule(name)))


class PackedLayer(torch.nn.Module):
    """For float32 on a CPU, where torch's only quick product of floats and bytes is its quantized embedding bag.

    `weight` has a row for each input: its weights' bytes, then the bag's own scale and offset.
    Each group of inputs is a bag.
    """

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias, self.scheme = layer.bias, layer.scheme
        ending = torch.tensor([1.0, -self.scheme.offset])
        ending = (ending if self.scheme.bits == 8 else ending.half()).view(torch.uint8)
        rows = int8.to_bytes(layer.integers().T, self.scheme)
        self.register_buffer("weight", torch.cat([rows, ending.expand(len(rows), -1)], 1))
        self.register_buffer("weight_scale", layer.weight_scale.T.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        rows_RI, (groups, width) = inputs.reshape(-1, len(self.weight)), self.weight_scale.shape
        if 0 < len(rows_RI) <= _MAX_BAG_ROWS:
            ops, byte = torch.ops.quantized, self.scheme.bits == 8
            bag = ops.embedding_bag_byte_rowwise_offsets if byte else ops.embedding_bag_4bit_rowwise_offsets
            factors = rows_RI.contiguous().view(-1)
            sums = bag(self.weight, *_bags(*rows_RI.shape, groups), per_sample_weights=factors)
            outputs_RO = sums.view(len(rows_RI), groups, -1)[:, :, :width].mul_(self.weight_scale).sum(1)
        else:
            floats_IO = int8.from_bytes(self.weight, self.scheme, width).float()
            floats_IO.view(groups, -1, width).mul_(self.weight_scale[:, None])
            outputs_RO = rows_RI @ floats_IO
        outputs = outputs_RO.view(*inputs.shape[:-1], width)
        return outputs if self.bias is None else outputs.add_(self.bias)


@functools.lru_cache(maxsize=256)
def _bags(rows: int, inputs: int, groups: int) -> tuple[Tensor, Tensor]:
    return torch.arange(inputs).repeat(rows), torch.arange(rows * groups) * (inputs // groups)
