"""The rows of each step: a function of the seed, the batch size and the step, whatever the number of workers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rayapp.data.order.batches import worker_slice
from rayapp.data.permutation import key_of, scrambled, shuffled
from rayapp.tabular.data.rows import Rows


@dataclass(frozen=True)
class TableBatch:
    """One worker's rows of a batch. Their cells are gathered only when a micro-batch needs them."""

    split: str
    source: Rows
    rows: np.ndarray
    first_row: int
    """Position of its first row among the rows of all workers."""
    loss_weights: dict[str, float] = field(default_factory=dict)
    """In a micro-batch, the factor for each output's summed loss."""

    def part(self, start: int, size: int, loss_weights: dict[str, float]) -> "TableBatch":
        rows = self.rows[start : start + size]
        return TableBatch(self.split, self.source, rows, self.first_row + start, loss_weights)

    def row_hash_sum(self) -> int:
        places = self.first_row + np.arange(len(self.rows))
        return int(scrambled(self.source.numbers[self.rows] << 32 | places, 0).sum())


def training_batches(
    source: Rows, batch_size: int, seed: int | None, first_step: int, rank: int, workers: int
) -> Iterator[TableBatch]:
    """Yield batches forever. An epoch's last batch may be short. With no seed, rows are not shuffled."""
    epoch, taken = divmod(first_step - 1, -(-len(source) // batch_size))
    while True:
        key = key_of(seed, "epoch", epoch)
        order = np.arange(len(source)) if seed is None else shuffled(len(source), key)
        for start in range(taken * batch_size, len(source), batch_size):
            yield _worker_batch("training", source, order[start : start + batch_size], rank, workers)
        epoch, taken = epoch + 1, 0


def held_out_batches(splits: dict[str, Rows], rank: int, workers: int) -> dict[str, TableBatch]:
    return {
        name: _worker_batch(name, rows, np.arange(len(rows)), rank, workers)
        for name, rows in splits.items()
        if name != "training" and len(rows)
    }


def _worker_batch(split: str, source: Rows, rows: np.ndarray, rank: int, workers: int) -> TableBatch:
    share = worker_slice(len(rows), rank, workers)
    return TableBatch(split, source, rows[share.start : share.stop], share.start)
