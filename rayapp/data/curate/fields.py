"""Signals that the user supplies: a record's own field, a function's answer, or a classifier's score."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from rayapp.data.curate.documents import Batch
from rayapp.data.curate.measure import Columns, Measure
from rayapp.data.read.field_paths import value_at
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError

OWN_FIELDS = "metadata."
BETWEEN_ITEMS = "\x1f"
_LONGEST_VALUE = 1000
_SECONDS_IN_A_YEAR = 31_556_952


@dataclass(frozen=True)
class Field(Measure):
    path: str
    needs_records = True

    def __call__(self, batch: Batch) -> Columns:
        values = [field_of(one.record, self.path) for one in batch.documents]
        return {"value": np.array(list(map(as_number, values))), "text": list(map(as_text, values))}


def field_of(record: Any, path: str) -> Any:
    """`metadata.NAME` is also a field beside the text, as it is in datatrove."""
    if not isinstance(record, dict):
        return None
    value = value_at(record, path)
    return (
        value_at(record, path.removeprefix(OWN_FIELDS))
        if value is None and path.startswith(OWN_FIELDS)
        else value
    )


def as_number(value: Any) -> float:
    """NaN if it is none. A table's cells are text."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        # A 0.7 that was stored in 32 bits is read as 0.699999988079071.
        widened = abs(number) < 1e6 and len(repr(number)) > 15 and float(np.float32(number)) == number
        return float(str(np.float32(number))) if widened else number
    return math.nan


def as_text(value: Any) -> str:
    """One spelling of each value, so that 3.0 equals 3, and a table's `True` a recipe's `true`. Empty for a null."""
    if isinstance(value, list):
        return BETWEEN_ITEMS.join(map(as_text, value))
    if value is None or value != value:
        return ""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return text.lower() if text.lower() in ("true", "false") else text[:_LONGEST_VALUE]


def as_year(text: str, end_of_day: bool = False) -> float:
    """A date or a time as a year with a fraction, in UTC unless it names a zone. Raises ValueError."""
    moment = datetime.fromisoformat(text)
    if end_of_day and len(text) <= len("2020-01-31"):
        moment += timedelta(days=1, milliseconds=-1)
    return 1970 + moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_IN_A_YEAR


@dataclass(frozen=True)
class FilterFunction(Measure):
    function: Transform
    needs_records = True

    def __call__(self, batch: Batch) -> Columns:
        return {
            "value": np.array(list(_answers(self.function, batch, (bool, np.bool_), "True or False")), bool)
        }


@dataclass(frozen=True)
class ScoreFunction(Measure):
    function: Transform
    needs_records = True

    def __call__(self, batch: Batch) -> Columns:
        return {"value": np.array(list(_answers(self.function, batch, numbers.Real, "a number")), np.float64)}


def _answers(function: Transform, batch: Batch, kind: Any, wanted: str) -> Iterator[Any]:
    for index in range(len(batch.texts)):
        try:
            answer = function.answer(copy.deepcopy(batch.record(index)))
        except Unreadable as error:
            raise UserError(f"{batch.place(index)}: {error}.") from None
        if not isinstance(answer, kind):
            cause = f"the {function.role} {function.name} gave {answer!r:.60}"
            raise UserError(f"{batch.place(index)}: {cause}. It should return {wanted}.")
        yield answer


@dataclass(frozen=True)
class Classifier(Measure):
    """It is measured on the cluster's devices, which fill in `score`."""

    location: str
    content: str
    """A hash of the model's files."""
    label: int | None
    """None for a model with one output."""
    score: Callable[[list[str]], np.ndarray] | None = field(default=None, compare=False)

    @property
    def identity(self) -> list[object]:
        return [type(self).__name__, self.version, self.content, self.label]

    def __call__(self, batch: Batch) -> Columns:
        assert self.score
        return {"value": self.score(batch.texts)}
