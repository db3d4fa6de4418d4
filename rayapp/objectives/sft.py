"""Supervised fine-tuning: next-token prediction on the trained tokens of examples, and on plain text."""

from torch import Tensor

from rayapp.data.examples.batches import ExampleBatch, ExampleRow
from rayapp.objectives.base import Passes, Work
from rayapp.objectives.passages import OnPassages


class Sft(OnPassages):
    def plan(self, batch: ExampleBatch, step: int | None, passes: Passes) -> Work:
        rows = batch.rows if self.packs else [ExampleRow([passage]) for passage in batch.passages]
        trained = sum(int(passage.trained.sum()) for passage in batch.passages)
        return Work(self.parts(batch.first_row, rows, passes), trained, batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        return self._over(
            part.passages, lambda one: self._next_token_loss(one.inputs, one.trained_N)[None]
        ).sum()
