"""A Bradley-Terry reward model: one score at a sequence's last token. P: pairs, S: sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch
from rayapp.data.shards.sequences import TokenSequence
from rayapp.errors import UserError
from rayapp.objectives.base import PAIR_METRICS, MicroBatching, StepPlan
from rayapp.objectives.sequences import Layout, SequenceObjective


class RewardModel(SequenceObjective):
    METRICS = PAIR_METRICS

    def __init__(self, model: Any, dtype: torch.dtype, settings: Any = None) -> None:
        if not isinstance(getattr(model, "score", None), torch.nn.Linear):
            raise UserError(f"{type(model).__name__} does not score a text with one linear layer at its end.")
        super().__init__(model, dtype, settings)

    @property
    def network(self) -> Any:
        return self.model.base_model

    def scores(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Finds the last token by length. transformers finds it by the pad id, which may also end a turn."""
        return self._run_packed(sequences, self._scores)

    def _scores(self, layout: Layout) -> Tensor:
        _, last_S, join = self._own_positions(layout.inputs, layout.starts_S + layout.lengths_S - 1)
        hidden_SH = self._run(layout.inputs).last_hidden_state.flatten(0, 1).index_select(0, last_S)
        layer = self.model.score  # FSDP may have gathered it in bfloat16.
        return join(
            hidden_SH.float() @ layer.weight[0].float() + (0 if layer.bias is None else layer.bias.float())
        )

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        return StepPlan(self.parts(batch.first_row, batch.rows, micro_batching), len(batch), batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        scores_S = self.scores(part.sequences)
        chosen_P, rejected_P = scores_S[0::2], scores_S[1::2]
        margin_P = self.tensor([row.metadata.get("margin", 0) for row in part.rows])
        self.metrics.add(accuracy=chosen_P > rejected_P, chosen_reward=chosen_P, rejected_reward=rejected_P)
        ranking_P = -torch.nn.functional.logsigmoid(chosen_P - rejected_P - margin_P)
        loss_P = ranking_P + self._settings.centering * (chosen_P + rejected_P).square()
        self._add_row_losses(part, loss_P)
        return loss_P.sum()
