"""What all orders of rows share: the length of the run, and where each source stands after a step."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from rayapp.data.shards.branch_point import BranchPoint, SourcePosition
from rayapp.data.shards.corpus import Corpus
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import BatchSchedule, Schedule


class SourceSizes(Protocol):
    train_rows: int
    validation_rows: int
    train_tokens: int
    validation_tokens: int


class BaseOrder(ABC):
    """Steps and rows count from the first run's step 1, through all branches."""

    sources: Mapping[str, SourceSizes]
    positions: dict[str, SourcePosition]
    """Where each source stands before this run's first step."""
    total_rows: int
    keeps_blend: bool
    """Whether a branch deals its first rows to the sources as its parent would have."""

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        self.branch = corpus.branch or BranchPoint()
        self.batches = BatchSchedule(recipe.train, self.branch.step, self.branch.rows)
        self._train, self._length, self._seed = recipe.train, recipe.data.sequence_length, recipe.seed

    @property
    def steps(self) -> int:
        return self.batches.steps_for(self.total_rows)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self._train, self.steps, self.branch.learning_rate)

    def rows_by_source(self) -> Counter[str]:
        """The rows of this run's own steps."""
        return self._rows_taken(max(self.total_rows, self.branch.rows))

    def repeats(self) -> dict[str, float]:
        """How many times the model goes through each source."""
        positions = self._advanced(self.rows_by_source())
        return {name: positions[name].epochs if name in positions else 0.0 for name in self.sources}

    def branch_point(self, step: int) -> BranchPoint:
        rows = min(self.batches.rows_after(step), self.total_rows)
        tokens = self.branch.tokens + (rows - self.branch.rows) * self._length
        sources = self.branch.sources | self._advanced(self._rows_taken(rows))
        return BranchPoint(
            step, rows, tokens, self.schedule.learning_rate(step), *self._blend_at(rows), sources
        )

    def _wanted_rows(self) -> int | None:
        """The rows at the end of the last step. None if the recipe counts epochs."""
        train, branch = self._train, self.branch
        steps = branch.step + train.cooldown if train.cooldown else train.steps
        if train.tokens and not steps:
            steps = self.batches.steps_for(branch.rows - (branch.tokens - train.tokens) // self._length)
        return None if steps is None else self.batches.rows_after(steps)

    def _advanced(self, rows: Counter[str]) -> dict[str, SourcePosition]:
        return {
            name: one._replace(
                taken=one.taken + rows[name],
                epochs=one.epochs + rows[name] / (self.sources[name].train_rows or 1),
            )
            for name, one in self.positions.items()
        }

    @abstractmethod
    def _rows_taken(self, end: int) -> Counter[str]:
        """How many of the rows from this run's first to `end` come from each source."""

    @abstractmethod
    def _blend_at(self, row: int) -> tuple[str, int]:
        """A digest of the blend that deals this row, and the row at which it began."""
