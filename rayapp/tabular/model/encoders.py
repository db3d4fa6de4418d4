"""Encoders turn a column into a vector for each row. B: rows, N: all rows' tokens end to end, H: width."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayapp.tabular.config import layers
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.model.layers import RNN_CELLS, ArrayModule, FcStack, Reduction, activation, embedding


class DenseEncoder(ArrayModule):
    """For numbers, binary values, dates and vectors. Without layers it is `passthrough`."""

    def __init__(self, settings: layers.Typed, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.layers = FcStack(metadata.get("vector_size", 1), settings.fc())
        self.width = self.layers.width

    def forward(self, values: np.ndarray) -> Tensor:
        return self.layers(self.floats(values.reshape(len(values), -1)))


class OneHotEncoder(ArrayModule):
    def __init__(self, settings: layers.Typed, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.width = len(metadata["idx2str"])

    def forward(self, labels_B: np.ndarray) -> Tensor:
        return nn.functional.one_hot(self.longs(labels_B), self.width).float()


class EmbeddingEncoder(ArrayModule):
    def __init__(self, settings: Any, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = embedding(len(metadata["idx2str"]), settings.embedding_size)
        self.dropout = activation(None, settings.dropout)
        self.width = settings.embedding_size

    def forward(self, ids: Any) -> Tensor:
        return self.dropout(self.embedding(self.longs(ids)))


class SequenceEncoder(EmbeddingEncoder):
    """Embeds the tokens of a sequence, set or bag, and reduces them. Subclasses add a layer between."""

    def __init__(self, settings: Any, metadata: dict[str, Any]) -> None:
        super().__init__(settings, metadata)
        max_length = metadata.get("max_sequence_length", 0)
        self.reduction = Reduction(settings.reduce_output, self._build(settings), max_length)
        self.layers = FcStack(self.reduction.width, settings.fc())
        self.width = self.layers.width

    def forward(self, rows: Ragged) -> Tensor:
        return self.layers(self.reduction(self._contextualize(super().forward(rows.values), rows), rows))

    def _build(self, settings: Any) -> int:
        """Create the layers of `_contextualize`, and return the width of their output."""
        return self.width

    def _contextualize(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        return embedded_NH


class ParallelCnnEncoder(SequenceEncoder):
    def _build(self, settings: layers.ParallelCnn) -> int:
        filters = settings.filters()
        self.convolutions: Any = nn.ModuleList(nn.Conv1d(self.width, count, size) for size, count in filters)
        self.activation = activation(settings.activation, settings.dropout)
        return sum(count for _, count in filters)

    def _contextualize(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        """Convolve by gathering each token's window and multiplying it, which spends no work on padding."""
        count, widest = len(embedded_NH), max(one.kernel_size[0] for one in self.convolutions)
        before = (widest - 1) // 2
        neighbours_NW = np.arange(count)[:, None] + np.arange(widest) - before
        starts_N, ends_N = (ends[rows.row_ids, None] for ends in (rows.offsets[:-1], rows.offsets[1:]))
        neighbours_NW[(neighbours_NW < starts_N) | (neighbours_NW >= ends_N)] = count
        with_blank = nn.functional.pad(embedded_NH, (0, 0, 0, 1))
        windows_NWH = with_blank.index_select(0, self.longs(neighbours_NW.ravel())).view(count, widest, -1)
        outputs = []
        for convolution in self.convolutions:
            size, kernel = convolution.kernel_size[0], convolution.weight.transpose(1, 2).flatten(1)
            window = windows_NWH.narrow(1, before - (size - 1) // 2, size).flatten(1)
            outputs.append(nn.functional.linear(window, kernel, convolution.bias))
        return self.activation(torch.cat(outputs, 1))


class RnnEncoder(SequenceEncoder):
    def _build(self, settings: layers.Rnn) -> int:
        self.cells = RNN_CELLS[settings.cell_type](
            self.width, settings.state_size, settings.num_layers, bidirectional=settings.bidirectional
        )
        return settings.state_size * (1 + settings.bidirectional)

    def _contextualize(self, embedded_NH: Tensor, rows: Ragged) -> Tensor:
        sequences = list(embedded_NH.split(rows.lengths.tolist()))
        packed, _ = self.cells(nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False))
        return self.unpad(nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0], rows.mask())


def build_encoder(feature: Any, metadata: dict[str, Any], pretrained: bool) -> ArrayModule:
    settings = feature.encoder
    if isinstance(settings, layers.Pretrained):
        from rayapp.tabular.model.pretrained import PretrainedEncoder  # transformers is slow to import.

        return PretrainedEncoder(settings, metadata, pretrained)
    encoders: dict[type, Any] = {
        layers.Typed: OneHotEncoder if feature.type == "category" else DenseEncoder,
        layers.Dense: DenseEncoder,
        layers.CategoryEmbedding: EmbeddingEncoder,
        layers.SetEmbedding: SequenceEncoder,
        layers.TokenEmbedding: SequenceEncoder,
        layers.ParallelCnn: ParallelCnnEncoder,
        layers.Rnn: RnnEncoder,
    }
    return encoders[type(settings)](settings, metadata)
