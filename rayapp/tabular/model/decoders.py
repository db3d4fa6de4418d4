"""Decoders turn the combined vector into predictions and losses. B: rows, H: width, C: classes, T: tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.data.tokens import END, PAD, START
from rayapp.tabular.model.layers import RNN_CELLS, ArrayModule, FcStack, embedding, linear


class DecoderOutput(NamedTuple):
    values: Tensor
    """Predicted numbers, or the probabilities of the classes or of each of `tokens`."""
    losses: Tensor | None
    """Each row's loss, summed over its tokens. None without targets."""
    tokens: Tensor | None = None


class Decoder(ArrayModule):
    def __init__(self, feature: Any, metadata: dict[str, Any], inputs: int) -> None:
        super().__init__()
        settings, self._type = feature.decoder, feature.type
        self.layers = FcStack(inputs, settings.fc())
        errors = {"mean_absolute_error": functional.l1_loss, "mean_squared_error": functional.mse_loss}
        self._loss: Any = errors.get(feature.loss.type, functional.binary_cross_entropy_with_logits)
        self._size = len(metadata["idx2str"]) if "idx2str" in metadata else metadata.get("vector_size", 1)
        self.projection = linear(self._build(settings, metadata), self._size)

    def terms(self, target: Any) -> np.ndarray:
        """How many terms each row's loss is the sum of."""
        return np.ones(len(target), np.int64)

    def init_bias_to_mean(self, target: Any) -> None:
        """Set a regressor's bias to the targets' mean, which would take thousands of steps to learn."""
        if self._type in ("number", "vector"):
            self.projection.bias.data.copy_(self.floats(np.atleast_1d(target.mean(0))))

    def forward(self, hidden_BH: Tensor, target: Any) -> DecoderOutput:
        logits_BC, losses_B = self.projection(self.layers(hidden_BH)), None
        if self._type == "category":
            if target is not None:
                losses_B = functional.cross_entropy(logits_BC, self.longs(target), reduction="none")
            return DecoderOutput(logits_BC.detach().softmax(1), losses_B)
        if target is not None:
            target_BC = self.floats(target.multi_hot(self._size) if self._type == "set" else target)
            losses_B = self._loss(logits_BC, target_BC.reshape(len(target), -1), reduction="none").mean(1)
        values_BC = logits_BC.detach().sigmoid() if self._type in ("binary", "set") else logits_BC.detach()
        return DecoderOutput(values_BC[:, 0] if self._type in ("binary", "number") else values_BC, losses_B)

    def _build(self, settings: Any, metadata: dict[str, Any]) -> int:
        """Create any layers before the projection, and return the width of their output."""
        return self.layers.width


class GeneratorDecoder(Decoder):
    """A recurrent network that sees the combined vector at every token."""

    def _build(self, settings: Any, metadata: dict[str, Any]) -> int:
        width, self._max_length = settings.state_size, metadata["max_sequence_length"] - 1
        self.context = linear(self.layers.width, width)
        self.embedding = embedding(self._size, width)
        self.cells = RNN_CELLS[settings.cell_type](2 * width, width, settings.num_layers, batch_first=True)
        return width

    def terms(self, target: Any) -> np.ndarray:
        return target.lengths - 1

    def forward(self, hidden_BH: Tensor, target: Any) -> DecoderOutput:
        """Predict with teacher forcing in training, and by greedy decoding otherwise."""
        context_B1H = self.context(self.layers(hidden_BH)).tanh()[:, None]
        if target is None:
            return self._generate(context_B1H)
        forced = self._teacher_forced(context_B1H, target)
        return forced if self.training else self._generate(context_B1H)._replace(losses=forced.losses)

    def _run_cells(self, context_B1H: Tensor, tokens_BT: Tensor, state: Any) -> tuple[Tensor, Any]:
        embedded_BTH = self.embedding(tokens_BT)
        return self.cells(torch.cat([embedded_BTH, context_B1H.expand_as(embedded_BTH)], 2), state)

    def _teacher_forced(self, context_B1H: Tensor, target: Ragged) -> DecoderOutput:
        ids_BT, mask_BT = target.padded(PAD), target.mask()[:, 1:]
        hidden_BTH, _ = self._run_cells(context_B1H, self.longs(ids_BT[:, :-1]), None)
        logits_NC = self.projection(self.unpad(hidden_BTH, mask_BT))
        losses_N = functional.cross_entropy(logits_NC, self.longs(ids_BT[:, 1:][mask_BT]), reduction="none")
        rows_N, positions_N = map(self.longs, np.nonzero(mask_BT))
        values_BT, tokens_BT = self._empty_output(len(target))
        tokens_BT[rows_N, positions_N] = logits_NC.detach().argmax(1)
        losses_B = losses_N.new_zeros(len(target)).index_add(0, rows_N, losses_N)
        return DecoderOutput(values_BT, losses_B, tokens_BT)

    def _generate(self, context_B1H: Tensor) -> DecoderOutput:
        values_BT, tokens_BT = self._empty_output(len(context_B1H))
        last_B, state = torch.full_like(tokens_BT[:, 0], START), None
        ended_B = torch.zeros_like(last_B, dtype=torch.bool)
        for position in range(self._max_length):
            hidden_B1H, state = self._run_cells(context_B1H, last_B[:, None], state)
            logits_BC = self.projection(hidden_B1H[:, 0])
            logits_BC[:, [START, PAD]] = -torch.inf
            likeliest_B, last_B = logits_BC.softmax(1).max(1)
            values_BT[:, position] = likeliest_B.masked_fill(ended_B, 1)
            tokens_BT[:, position] = last_B.masked_fill(ended_B, PAD)
            if (ended_B := ended_B | (last_B == END)).all():
                break
        return DecoderOutput(values_BT, None, tokens_BT)

    def _empty_output(self, rows: int) -> tuple[Tensor, Tensor]:
        shape, device = (rows, self._max_length), self.context.weight.device
        return torch.ones(shape, device=device), torch.full(shape, PAD, device=device)
