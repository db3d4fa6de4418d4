"""Direct preference optimization (Rafailov et al., 2023). P: pairs."""

from typing import Any

import torch
from torch import Tensor

from rayapp.data.examples.batches import ExampleBatch
from rayapp.data.shards.corpus import Rows
from rayapp.objectives.base import MicroBatching, StepPlan
from rayapp.objectives.metrics import MetricAccumulator
from rayapp.objectives.reference import ScoreCache, Scorer
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import objectives


class Dpo(SequenceObjective):
    def __init__(self, model: Any, dtype: torch.dtype, settings: objectives.Dpo) -> None:
        super().__init__(model, dtype)
        self._beta, self.metrics = (
            settings.beta,
            MetricAccumulator(["accuracy", "chosen_reward", "rejected_reward"]),
        )

    def refer_to(self, reference: Scorer, sources: dict[str, Rows]) -> None:
        self._cache = ScoreCache(reference, sources, sides=2)
        self.kept |= self._cache.tensors

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        rows = self._cache.attach(batch.rows, micro_batching)
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), len(rows), batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        reference = self.tensor([row.metadata["reference"] for row in part.rows]).flatten()
        rewards = self._beta * (self.log_probs(part.sequences) - reference)
        chosen_P, rejected_P = rewards[0::2], rewards[1::2]
        self.metrics.add(accuracy=chosen_P > rejected_P, chosen_reward=chosen_P, rejected_reward=rejected_P)
        return -torch.nn.functional.logsigmoid(chosen_P - rejected_P).sum()
