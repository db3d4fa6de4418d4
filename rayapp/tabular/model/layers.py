"""Pieces that encoders and decoders share. B: rows, N: the tokens of all rows end to end, H: width."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayapp.tabular.data.rows import Ragged

CELLS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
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


class Placed(nn.Module):
    """A module that takes NumPy arrays, wherever it is."""

    _place: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_place", torch.empty(0), persistent=False)

    def floats(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).to(self._place.device)

    def whole(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._place.device)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def embedding(tokens: int, width: int) -> Any:
    # Small, since at a rate of 0.001 early stopping comes before larger noise is outgrown.
    return nn.Embedding.from_pretrained(torch.empty(tokens, width).uniform_(-0.1, 0.1), freeze=False)


def activated(activation: str | None, dropout: float) -> nn.Module:
    function = _ACTIVATIONS[activation]()
    return nn.Sequential(function, nn.Dropout(dropout)) if dropout else function


class Stack(nn.Sequential):
    """Fully connected layers, or none."""

    def __init__(self, inputs: int, widths: Sequence[int], activation: str | None, dropout: float) -> None:
        super().__init__()
        self.width = inputs
        for width in widths:
            self.extend([linear(self.width, width), activated(activation, dropout)])
            self.width = width


class Reduction(Placed):
    """One vector for each row. There is no padding to take part, so a row's result does not depend on its batch."""

    def __init__(self, mode: str | None, inputs: int, longest: int) -> None:
        super().__init__()
        self._mode, self._longest = mode or "concat", longest
        self.width = inputs * longest if self._mode == "concat" else inputs

    def forward(self, hidden_NH: Tensor, rows: Ragged) -> Tensor:
        count, width = len(rows), hidden_NH.shape[1]
        if self._mode in ("last", "cls_pooled"):
            return hidden_NH.index_select(
                0, self.whole(rows.offsets[1:] - 1 if self._mode == "last" else rows.offsets[:-1])
            )
        if self._mode == "concat":
            places_N = self.whole(np.flatnonzero(rows.mask(self._longest)))
            return (
                hidden_NH.new_zeros(count * self._longest, width)
                .index_copy(0, places_N, hidden_NH)
                .view(count, -1)
            )
        owners_N, empty_BH = self.whole(rows.owners), hidden_NH.new_zeros(count, width)
        if self._mode == "max":
            return empty_BH.scatter_reduce(
                0, owners_N[:, None].expand_as(hidden_NH), hidden_NH, "amax", include_self=False
            )
        sums_BH = empty_BH.index_add(0, owners_N, hidden_NH)
        return sums_BH if self._mode == "sum" else sums_BH / self.floats(rows.lengths)[:, None]

    def extra_repr(self) -> str:
        return self._mode
