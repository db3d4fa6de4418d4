"""From the combined vector to an output's answer and loss. B: rows, H: width, C: classes, T: tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.data.tokens import END, PAD, START
from rayapp.tabular.model.layers import CELLS, Placed, Stack, embedding, linear


class Decoded(NamedTuple):
    values: Tensor
    """Numbers, or else probabilities: of the classes, or of each of `tokens`."""
    losses: Tensor | None
    """Of each row, summed over its terms. None without the truth."""
    tokens: Tensor | None = None


class Decoder(Placed):
    def __init__(self, feature: Any, facts: dict[str, Any], inputs: int) -> None:
        super().__init__()
        settings, self._kind = feature.decoder, feature.type
        widths = [settings.fc_output_size] * settings.num_fc_layers
        self.layers = Stack(inputs, widths, settings.fc_activation, settings.fc_dropout)
        self._error = (
            functional.l1_loss if feature.loss.type == "mean_absolute_error" else functional.mse_loss
        )
        self._size = len(facts["idx2str"]) if "idx2str" in facts else facts.get("vector_size", 1)
        self.projection = linear(self._build(settings, facts), self._size)

    def terms(self, truth: Any) -> np.ndarray:
        """For each row, how many of them its loss adds up."""
        return np.ones(len(truth), np.int64)

    def start_from_mean(self, truth: Any) -> None:
        """At a rate of 0.001 a bias would need thousands of steps to travel to a target's mean."""
        if self._kind in ("number", "vector"):
            self.projection.bias.data.copy_(self.floats(np.atleast_1d(truth.mean(0))))

    def forward(self, hidden_BH: Tensor, truth: Any) -> Decoded:
        scores_BC, losses_B = self.projection(self.layers(hidden_BH)), None
        if self._kind == "category":
            if truth is not None:
                losses_B = functional.cross_entropy(scores_BC, self.whole(truth), reduction="none")
            return Decoded(scores_BC.detach().softmax(1), losses_B)
        flags = self._kind in ("binary", "set")
        if truth is not None:
            truth_BC = self.floats(
                truth.flags(self._size) if self._kind == "set" else truth.reshape(len(truth), -1)
            )
            loss: Any = functional.binary_cross_entropy_with_logits if flags else self._error
            losses_B = loss(scores_BC, truth_BC, reduction="none").mean(1)
        values_BC = scores_BC.detach().sigmoid() if flags else scores_BC.detach()
        return Decoded(values_BC[:, 0] if self._kind in ("binary", "number") else values_BC, losses_B)

    def _build(self, settings: Any, facts: dict[str, Any]) -> int:
        """Returns the width before the projection."""
        return self.layers.width


class Generator(Decoder):
    """A recurrent network that sees the combined vector at every token."""

    def _build(self, settings: Any, facts: dict[str, Any]) -> int:
        width, self._longest = settings.state_size, facts["max_sequence_length"] - 1
        self.context = linear(self.layers.width, width)
        self.embedding = embedding(self._size, width)
        self.cells = CELLS[settings.cell_type](2 * width, width, settings.num_layers, batch_first=True)
        return width

    def terms(self, truth: Any) -> np.ndarray:
        return truth.lengths - 1

    def forward(self, hidden_BH: Tensor, truth: Any) -> Decoded:
        """In training the answer is each next token after the true ones. Otherwise it is written greedily."""
        context_B1H = self.context(self.layers(hidden_BH)).tanh()[:, None]
        if truth is None:
            return self._written(context_B1H)
        taught = self._taught(context_B1H, truth)
        return taught if self.training else self._written(context_B1H)._replace(losses=taught.losses)

    def _advance(self, context_B1H: Tensor, tokens_BT: Tensor, state: Any) -> tuple[Tensor, Any]:
        embedded_BTH = self.embedding(tokens_BT)
        return self.cells(torch.cat([embedded_BTH, context_B1H.expand_as(embedded_BTH)], 2), state)

    def _taught(self, context_B1H: Tensor, truth: Ragged) -> Decoded:
        ids_BT, given_BT = truth.padded(PAD), truth.mask()[:, 1:]
        hidden_BTH, _ = self._advance(context_B1H, self.whole(ids_BT[:, :-1]), None)
        scores_NC = self.projection(
            hidden_BTH.flatten(0, 1).index_select(0, self.whole(np.flatnonzero(given_BT)))
        )
        losses_N = functional.cross_entropy(scores_NC, self.whole(ids_BT[:, 1:][given_BT]), reduction="none")
        rows_N, places_N = map(self.whole, np.nonzero(given_BT))
        values_BT, tokens_BT = self._blank(len(truth))
        tokens_BT[rows_N, places_N] = scores_NC.detach().argmax(1)
        return Decoded(values_BT, losses_N.new_zeros(len(truth)).index_add(0, rows_N, losses_N), tokens_BT)

    def _written(self, context_B1H: Tensor) -> Decoded:
        values_BT, tokens_BT = self._blank(len(context_B1H))
        last_B, state = torch.full_like(tokens_BT[:, 0], START), None
        ended_B = torch.zeros_like(last_B, dtype=torch.bool)
        for place in range(self._longest):
            hidden_B1H, state = self._advance(context_B1H, last_B[:, None], state)
            scores_BC = self.projection(hidden_B1H[:, 0])
            scores_BC[:, [START, PAD]] = -torch.inf
            likeliest_B, last_B = scores_BC.softmax(1).max(1)
            values_BT[:, place] = likeliest_B.masked_fill(ended_B, 1)
            tokens_BT[:, place] = last_B.masked_fill(ended_B, PAD)
            if (ended_B := ended_B | (last_B == END)).all():
                break
        return Decoded(values_BT, None, tokens_BT)

    def _blank(self, rows: int) -> tuple[Tensor, Tensor]:
        shape, device = (rows, self._longest), self.context.weight.device
        return torch.ones(shape, device=device), torch.full(shape, PAD, device=device)


def decoder_for(feature: Any, facts: dict[str, Any], inputs: int) -> Decoder:
    return (Generator if feature.decoder.type == "generator" else Decoder)(feature, facts, inputs)
