"""What every evaluation has in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rayapp.recipe.evaluation import Precision


@dataclass(frozen=True)
class Subject:
    """A model to measure."""

    name: str
    location: str
    tokenizer: str
    trust_remote_code: bool
    context: int | None


class Ratio(NamedTuple):
    """A score as one sum over another, with a term for each unit that a bootstrap may draw."""

    above: np.ndarray
    below: np.ndarray
    finish: Callable[[Any], Any] = np.asarray

    def over(self, units: Any = slice(None)) -> float:
        return float(self.finish(self.above[units].sum() / self.below[units].sum()))


class Measured(NamedTuple):
    scores: dict[str, Any]
    ratios: dict[str, Ratio]
    """Of the scores that models are compared by."""
    predictions: dict[str, str]


class Task(Protocol):
    """Data that has been read and checked. Work is a list of items, each a list of units of progress."""

    unit: str
    precision: Precision

    def cut(self, subject: Subject, tokenizer: Any, note: Callable[[str], None]) -> list[list[Any]]: ...

    @property
    def solver(self) -> Callable[[Any, Any], Callable[[list[Any]], list[Any]]]:
        """Travels to each worker. Given the model and its tokenizer, it gives an answer for each unit."""

    def score(self, answers: list[Any]) -> Measured:
        """Of all the units that were last cut, in any order."""


def filled(things: Sequence[Any], sizes: Sequence[int], most: int) -> Iterator[list[Any]]:
    """Runs of neighbours whose sizes add up to `most` at most, or of one."""
    run: list[Any] = []
    total = 0
    for thing, size in zip(things, sizes, strict=True):
        if run and total + size > most:
            yield run
            run, total = [], 0
        run.append(thing)
        total += size
    if run:
        yield run
