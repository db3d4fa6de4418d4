"""Direct preference optimization (Rafailov et al., 2023). P: pairs."""

from typing import Any

import torch
from torch import Tensor

from rayapp.data.corpus import Rows
from rayapp.data.examples.batches import ExampleBatch
from rayapp.objectives.base import Passes, Work
from rayapp.objectives.passages import OnPassages
from rayapp.objectives.reference import ScoreCache, Scorer
from rayapp.objectives.tally import Tally
from rayapp.recipe import objectives


class Dpo(OnPassages):
    def __init__(self, model: Any, dtype: torch.dtype, settings: objectives.Dpo) -> None:
        super().__init__(model, dtype)
        self._beta, self.tally = settings.beta, Tally(["accuracy", "chosen_reward", "rejected_reward"])

    def refer_to(self, reference: Scorer, sources: dict[str, Rows]) -> None:
        self._cache = ScoreCache(reference, sources, sides=2)
        self.kept |= self._cache.tensors

    def plan(self, batch: ExampleBatch, step: int | None, passes: Passes) -> Work:
        rows = self._cache.attach(batch.rows, passes)
        return Work(self.parts(batch.first_row, rows, passes), len(rows), batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        reference = self.tensor([row.facts["reference"] for row in part.rows]).flatten()
        rewards = self._beta * (self.log_probs(part.passages) - reference)
        chosen_P, rejected_P = rewards[0::2], rewards[1::2]
        self.tally.add(accuracy=chosen_P > rejected_P, chosen_reward=chosen_P, rejected_reward=rejected_P)
        return -torch.nn.functional.logsigmoid(chosen_P - rejected_P).sum()
