"""What every evaluation has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.evaluation.bootstrap import Ratio
from rayapp.recipe import Recipe

Predictor = Callable[[list[Any]], list[Any]]
"""Gives an output for each input of a batch."""


@dataclass(frozen=True)
class ModelInfo:
    name: str
    location: str
    tokenizer: str
    trust_remote_code: bool
    context_length: int | None

    def load_tokenizer(self) -> Any:
        return load_pretrained(self.tokenizer, self.trust_remote_code)


class Window(NamedTuple):
    """A stretch of a document's tokens to compute losses for."""

    document: int
    start: int
    ids: np.ndarray
    context_tokens: int
    """The number of leading tokens that are not scored."""


class TaskResult(NamedTuple):
    scores: dict[str, Any]
    ratios: dict[str, Ratio]
    """The scores that models are compared by."""
    predictions: dict[str, Any]


class Task(ABC):
    """An evaluation whose data has been read and checked. It lives on the driver, and imports no torch."""

    unit: str
    """What the progress bar counts."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @classmethod
    def from_recipe(cls, settings: Any, recipe: Recipe, models: Sequence[ModelInfo]) -> Self:
        return cls(settings)

    @classmethod
    def fingerprint(cls, settings: Any) -> dict[str, Any]:
        """A run repeats the evaluation when this changes."""
        return settings.model_dump()

    @abstractmethod
    def batches(self, info: ModelInfo, tokenizer: Any, note: Callable[[str], None]) -> list[list[Any]]:
        """The inputs for one model. How they are cut must not depend on the number of workers."""

    @staticmethod
    @abstractmethod
    def predictor(settings: Any, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        """Make the function that runs a batch. Called once on each worker."""

    @abstractmethod
    def score(self, outputs: list[Any]) -> TaskResult:
        """Combine the outputs for the latest `batches`, which come in any order."""


def pack(items: Sequence[Any], size_of: Callable[[Any], int], max_size: int) -> Iterator[list[Any]]:
    """Group neighbouring items up to a total size. A larger item is a group of its own."""
    group: list[Any] = []
    total = 0
    for item in items:
        if group and total + size_of(item) > max_size:
            yield group
            group, total = [], 0
        group.append(item)
        total += size_of(item)
    if group:
        yield group
