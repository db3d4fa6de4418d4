"""Supervised fine-tuning: next-token prediction on the trained tokens of examples, and on plain text."""

import torch
from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch
from rayapp.objectives.base import MicroBatching, StepPlan
from rayapp.objectives.sequences import Layout, SequenceObjective, unpacked


class Sft(SequenceObjective):
    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        rows = batch.rows if self.packs else unpacked(batch.rows)
        trained = sum(int(sequence.trained.sum()) for sequence in batch.sequences)
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), trained, batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        token_losses = []

        def run(layout: Layout) -> Tensor:
            loss, losses_N = self._next_token_loss(layout.inputs, layout.trained_N)
            token_losses.append(losses_N)
            return loss[None]

        total = self._run_packed(part.sequences, run).sum()
        self._add_token_losses(part, torch.cat(token_losses))
        return total
