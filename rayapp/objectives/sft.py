"""Supervised fine-tuning: next-token prediction on the trained tokens of examples, and on plain text."""

from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.objectives.base import MicroBatching, StepPlan
from rayapp.objectives.sequences import Layout, SequenceObjective


class Sft(SequenceObjective):
    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        rows = batch.rows if self.packs else [ExampleRow([sequence]) for sequence in batch.sequences]
        trained = sum(int(sequence.trained.sum()) for sequence in batch.sequences)
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), trained, batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        return self._run_packed(part.sequences, self._loss).sum()

    def _loss(self, layout: Layout) -> Tensor:
        return self._next_token_loss(layout.inputs, layout.trained_N)[None]
