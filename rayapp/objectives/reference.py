"""Log-probabilities under the reference model, which is the frozen model that the run started from."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.corpus import Rows
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.sequences import SequenceObjective

Score = Callable[[SequenceObjective, ExampleBatch], Sequence[Tensor]]
"""Returns a tensor for each row of a micro-batch."""


class Scorer:
    """Runs a model without gradients. `context` may change it meanwhile, such as by switching LoRA off."""

    def __init__(
        self, model: SequenceObjective, context: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self._model, self._context = model, context

    def _score(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching, score: Score) -> list[Tensor]:
        """Returns the scores in the order of the rows."""
        found: dict[int, Tensor] = {}
        with self._context():
            for part in self._model.parts(0, rows, micro_batching, at_least=0):
                scores = self._model.infer(functools.partial(score, self._model, part))
                found |= zip(map(id, part.rows), scores, strict=True)
        return [found[id(row)] for row in rows]

    def attach_token_log_probs(
        self, rows: Sequence[ExampleRow], micro_batching: MicroBatching, temperature: float = 1.0
    ) -> list[ExampleRow]:
        """Adds the trained tokens' log-probabilities as the metadata `reference`. Each row is one sequence."""

        def score(model: SequenceObjective, part: ExampleBatch) -> Sequence[Tensor]:
            counts = [int(sequence.trained.sum()) for sequence in part.sequences]
            return model.token_log_probs(part.sequences, temperature).split(counts)

        scores = self._score(rows, micro_batching, score)
        return [row.with_metadata(reference=one) for row, one in zip(rows, scores, strict=True)]

    def log_probs(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching) -> list[list[float]]:
        """The summed log-probability of each sequence of each row."""

        def score(model: SequenceObjective, part: ExampleBatch) -> Sequence[Tensor]:
            return model.log_probs(part.sequences).cpu().split([len(row.sequences) for row in part.rows])

        return [one.tolist() for one in self._score(rows, micro_batching, score)]


class ScoreCache:
    """Scores each row with the reference once. Every worker keeps all scores, since rows move between them.

    Checkpoints hold the scores. Computed again in other micro-batches, their last bits would differ.
    """

    def __init__(self, reference: Scorer, sources: dict[str, Rows], sides: int) -> None:
        self._reference = reference
        by_id = {rows.id: np.full((rows.train + rows.validation, sides), np.nan) for rows in sources.values()}
        self._tables = {name: by_id[rows.id] for name, rows in sources.items()}
        self.tensors = {f"reference_scores.{key}": torch.from_numpy(table) for key, table in by_id.items()}

    def attach(self, rows: Sequence[ExampleRow], micro_batching: MicroBatching) -> list[ExampleRow]:
        """Adds each sequence's summed log-probability as the metadata `reference`."""
        unseen = [row for row in rows if np.isnan(self._tables[row.source][row.number, 0])]
        scores = zip(unseen, self._reference.log_probs(unseen, micro_batching), strict=True)
        for news in micro_batching.workers.gather([(row.source, row.number, score) for row, score in scores]):
            for source, number, score in news:
                self._tables[source][number] = score
        return [row.with_metadata(reference=self._tables[row.source][row.number].copy()) for row in rows]
