"""Layers that encoders and decoders share. B: rows, N: the tokens of all rows end to end, H: width."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayapp.tabular.config.layers import FcLayers
from rayapp.tabular.data.rows import Ragged

RNN_CELLS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
_ACTIVATIONS = {
    None: nn.Identity,
    "relu": nn.ReLU,
    "leakyRelu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class ArrayModule(nn.Module):
    """A module that takes NumPy arrays, and copies them to the device that it is on."""

    width: int
    """The size of its output vectors."""
    _device_marker: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    def floats(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).to(self._device_marker.device)

    def longs(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._device_marker.device)

    def unpad(self, padded_BTH: Tensor, mask_BT: np.ndarray) -> Tensor:
        """The vectors where the mask is set, end to end."""
        return padded_BTH.flatten(0, 1).index_select(0, self.longs(np.flatnonzero(mask_BT)))


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def embedding(tokens: int, width: int) -> Any:
    # Small initial values: at a learning rate of 0.001, training stops early before it unlearns larger noise.
    return nn.Embedding.from_pretrained(torch.empty(tokens, width).uniform_(-0.1, 0.1), freeze=False)


def activation(name: str | None, dropout: float) -> nn.Module:
    function = _ACTIVATIONS[name]()
    return nn.Sequential(function, nn.Dropout(dropout)) if dropout else function


class FcStack(nn.Sequential):
    """Fully connected layers, or none."""

    def __init__(self, inputs: int, layers: FcLayers) -> None:
        super().__init__()
        self.width = inputs
        for width in layers.widths:
            self.extend([linear(self.width, width), activation(layers.activation, layers.dropout)])
            self.width = width


class Reduction(ArrayModule):
    """Reduces a row's tokens to one vector. It sees no padding, so the result does not depend on the batch."""

    def __init__(self, mode: str | None, inputs: int, max_length: int) -> None:
        super().__init__()
        self._mode, self._max_length = mode or "concat", max_length
        self.width = inputs * max_length if self._mode == "concat" else inputs

    def forward(self, hidden_NH: Tensor, rows: Ragged) -> Tensor:
        count, width = len(rows), hidden_NH.shape[1]
        if self._mode in ("last", "cls_pooled"):
            tokens_B = rows.offsets[1:] - 1 if self._mode == "last" else rows.offsets[:-1]
            return hidden_NH.index_select(0, self.longs(tokens_B))
        if self._mode == "concat":
            padded = hidden_NH.new_zeros(count * self._max_length, width)
            positions_N = self.longs(np.flatnonzero(rows.mask(self._max_length)))
            return padded.index_copy(0, positions_N, hidden_NH).view(count, -1)
        rows_N, empty_BH = self.longs(rows.row_ids), hidden_NH.new_zeros(count, width)
        if self._mode == "max":
            rows_NH = rows_N[:, None].expand_as(hidden_NH)
            return empty_BH.scatter_reduce(0, rows_NH, hidden_NH, "amax", include_self=False)
        sums_BH = empty_BH.index_add(0, rows_N, hidden_NH)
        return sums_BH if self._mode == "sum" else sums_BH / self.floats(rows.lengths)[:, None]

    def extra_repr(self) -> str:
        return self._mode
