"""From a column's cells to a vector for each row. B: rows, N: the tokens of all rows end to end, H: width."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayapp.tabular.config import layers
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.model.layers import CELLS, Placed, Reduction, Stack, activated, embedding


class Encoder(Placed):
    width: int


class Values(Encoder):
    """Numbers, truth values and vectors."""

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__()
        size = facts.get("vector_size", 1)
        if isinstance(settings, layers.Dense):
            self.layers = Stack(
                size, [settings.output_size] * settings.num_layers, settings.activation, settings.dropout
            )
        else:
            self.layers = Stack(size, [], None, 0)
        self.width = self.layers.width

    def forward(self, values: np.ndarray) -> Tensor:
        return self.layers(self.floats(values.reshape(len(values), -1)))


class OneHot(Encoder):
    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__()
        self.width = len(facts["idx2str"])

    def forward(self, labels_B: np.ndarray) -> Tensor:
        return nn.functional.one_hot(self.whole(labels_B), self.width).float()


class Embedded(Encoder):
    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = embedding(len(facts["idx2str"]), settings.embedding_size)
        self.dropout = activated(None, settings.dropout)
        self.width = settings.embedding_size

    def forward(self, ids: Any) -> Tensor:
        return self.dropout(self.embedding(self.whole(ids)))


class Items(Embedded):
    """Sets and bags: the sum of their items."""

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.reduction = Reduction("sum", self.width, 0)
        self.layers = Stack(self.width, settings.widths, settings.activation, settings.dropout)
        self.width = self.layers.width

    def forward(self, rows: Ragged) -> Tensor:
        return self.layers(self.reduction(super().forward(rows.values), rows))


class Tokens(Embedded):
    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.reduction = Reduction(
            settings.reduce_output, self._build(settings), facts["max_sequence_length"]
        )
        stacked = (
            (settings.widths, settings.activation) if isinstance(settings, layers.Stacked) else ([], None)
        )
        self.layers = Stack(self.reduction.width, *stacked, settings.dropout)
        self.width = self.layers.width

    def forward(self, rows: Ragged) -> Tensor:
        return self.layers(self.reduction(self._in_context(super().forward(rows.values), rows), rows))

    def _build(self, settings: Any) -> int:
        """Returns the width of a token in its context."""
        return self.width

    def _in_context(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        return embedded_NH


class ParallelCnn(Tokens):
    def _build(self, settings: Any) -> int:
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.width, channels, span) for span, channels in settings.filters
        )
        self.activation = activated(settings.activation, settings.dropout)
        self._spans = [span for span, _ in settings.filters]
        return sum(channels for _, channels in settings.filters)

    def _in_context(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        """Each token's window is gathered and multiplied, so that no work is spent on padding."""
        count, widest = len(embedded_NH), max(self._spans)
        before = (widest - 1) // 2
        neighbours_NW = np.arange(count)[:, None] + np.arange(widest) - before
        starts_N, ends_N = (ends[rows.owners, None] for ends in (rows.offsets[:-1], rows.offsets[1:]))
        neighbours_NW[(neighbours_NW < starts_N) | (neighbours_NW >= ends_N)] = count
        with_blank = nn.functional.pad(embedded_NH, (0, 0, 0, 1))
        windows_NWH = with_blank.index_select(0, self.whole(neighbours_NW.ravel())).view(count, widest, -1)
        outputs = []
        convolution: Any
        for span, convolution in zip(self._spans, self.convolutions, strict=True):
            own = windows_NWH.narrow(1, before - (span - 1) // 2, span).flatten(1)
            outputs.append(
                nn.functional.linear(own, convolution.weight.transpose(1, 2).flatten(1), convolution.bias)
            )
        return self.activation(torch.cat(outputs, 1))


class Recurrent(Tokens):
    def _build(self, settings: Any) -> int:
        self.cells = CELLS[settings.cell_type](
            self.width, settings.state_size, settings.num_layers, bidirectional=settings.bidirectional
        )
        return settings.state_size * (1 + settings.bidirectional)

    def _in_context(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        packed = nn.utils.rnn.pack_sequence(
            list(embedded_NH.split(rows.lengths.tolist())), enforce_sorted=False
        )
        padded_BTH, _ = nn.utils.rnn.pad_packed_sequence(self.cells(packed)[0], batch_first=True)
        return padded_BTH.flatten(0, 1).index_select(0, self.whole(np.flatnonzero(rows.mask())))


def encoder_for(feature: Any, facts: dict[str, Any], pretrained_weights: bool) -> Encoder:
    settings = feature.encoder
    if isinstance(settings, layers.Pretrained):
        from rayapp.tabular.model.pretrained import Pretrained

        return Pretrained(settings, facts, pretrained_weights)
    kinds: dict[type, Any] = {
        layers.Plain: OneHot if feature.type == "category" else Values,
        layers.Dense: Values,
        layers.LabelEmbedding: Embedded,
        layers.ItemEmbedding: Items,
        layers.TokenEmbedding: Tokens,
        layers.ParallelCnn: ParallelCnn,
        layers.Recurrent: Recurrent,
    }
    return kinds[type(settings)](settings, facts)
