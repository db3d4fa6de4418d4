"""The weighted sum of a table model's losses, each a mean over its own terms."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rayapp.objectives.base import MicroBatching, Objective, StepPlan
from rayapp.tabular.data.batches import TableBatch
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.model.decoders import DecoderOutput
from rayapp.tabular.model.network import Network

Observer = Callable[[str, Rows, dict[str, DecoderOutput]], None]
"""Is given the split, the rows and the outputs of each micro-batch."""


class TableLoss(Objective):
    def __init__(self, network: Network, eval_batch_size: int, observe: Observer) -> None:
        super().__init__(network)
        self.adapted = True  # A frozen encoder stays out of the checkpoints.
        self._weights = {feature.name: feature.loss.weight for feature in network.outputs}
        self._eval_batch_size, self._observe = eval_batch_size, observe

    def plan(self, batch: TableBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        count, decoders = len(batch.rows), self.model.decoders
        own = [decoders[name].terms(batch.source.columns[name][batch.rows]).sum() for name in self._weights]
        # The trainer divides by the rows, but a generated output's loss is a mean over its tokens.
        rows, *terms = micro_batching.workers.sum([count, *map(int, own)])
        weights = {
            name: weight * rows / total
            for (name, weight), total in zip(self._weights.items(), terms, strict=True)
        }
        size = self._eval_batch_size if step is None else micro_batching.rows
        starts = range(0, count if step is None else -(-int(rows) // micro_batching.workers.size), size)
        return StepPlan([batch.part(start, size, weights) for start in starts], count, count)

    def forward(self, batch: TableBatch) -> Tensor:
        # A worker without rows must still join the all-reduce, so it runs one row that does not count.
        rows = batch.source[batch.rows if len(batch.rows) else np.zeros(1, np.int64)]
        decoded = self.model(rows)
        if len(batch.rows):
            self._observe(batch.split, rows, decoded)
        loss: Any = sum(weight * decoded[name].losses.sum() for name, weight in batch.loss_weights.items())
        return loss if len(batch.rows) else loss * 0
