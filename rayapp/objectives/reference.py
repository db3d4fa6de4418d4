"""The frozen starting model, and its scores of the examples that it has seen."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.examples.batches import ExampleBatch, ExampleRow
from rayapp.data.shards.corpus import Rows
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.sequences import SequenceObjective

Score = Callable[[SequenceObjective, ExampleBatch], Sequence[Tensor]]
"""Gives something for each row of a part."""


class Scorer:
    """Passes without gradients, through a model as it is or within a context that changes it."""

    def __init__(
        self, model: SequenceObjective, context: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self._model, self._context = model, context

    def of(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching, score: Score) -> list[Tensor]:
        """In the order of the rows."""
        found: dict[int, Tensor] = {}
        with self._context():
            for part in self._model.parts(0, rows, micro_batching, least=0):
                scores = self._model.infer(functools.partial(score, self._model, part))
                found |= zip(map(id, part.rows), scores, strict=True)
        return [found[id(row)] for row in rows]

    def attach_token_log_probs(
        self, rows: Sequence[ExampleRow], micro_batching: MicroBatching, temperature: float = 1.0
    ) -> list[ExampleRow]:
        """Rows of one sequence each, with their trained tokens' log-probabilities as the metadata `reference`."""

        def score(model: SequenceObjective, part: ExampleBatch) -> Sequence[Tensor]:
            counts = [int(sequence.trained.sum()) for sequence in part.sequences]
            return model.token_log_probs(part.sequences, temperature).split(counts)

        scores = self.of(rows, micro_batching, score)
        return [row.with_metadata(reference=one) for row, one in zip(rows, scores, strict=True)]

    def log_probs(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching) -> list[list[float]]:
        """Of each passage of each row."""

        def score(model: SequenceObjective, part: ExampleBatch) -> Sequence[Tensor]:
            return model.log_probs(part.sequences).cpu().split([len(row.sequences) for row in part.rows])

        return [one.tolist() for one in self.of(rows, micro_batching, score)]


class ScoreCache:
    """Every worker knows every score, since a row goes to another worker in the next epoch.

    Checkpoints hold the scores. Computed again, among other neighbours, their last bits would differ.
    """

    def __init__(self, reference: Scorer, sources: dict[str, Rows], sides: int) -> None:
        self._reference = reference
        self.tensors = {
            f"reference_scores.{rows.id}": torch.full(
                (rows.train + rows.validation, sides), torch.nan, dtype=torch.float64
            )
            for rows in sources.values()
        }
        self._tables = {
            name: self.tensors[f"reference_scores.{rows.id}"].numpy() for name, rows in sources.items()
        }

    def attach(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching) -> list[ExampleRow]:
        """The rows, with their passages' log-probabilities as the fact `reference`."""
        unseen = [row for row in rows if np.isnan(self._tables[row.source][row.number, 0])]
        scores = zip(unseen, self._reference.log_probs(unseen, micro_batching), strict=True)
        for news in micro_batching.workers.gather([(row.source, row.number, score) for row, score in scores]):
            for source, number, score in news:
                self._tables[source][number] = score
        return [row.with_metadata(reference=self._tables[row.source][row.number].copy()) for row in rows]
