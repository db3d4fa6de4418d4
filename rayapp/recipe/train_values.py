"""The keys of `train` that take several forms: token counts, batch sizes, and steps to skip."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rayapp.recipe.section import Section

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def _token_count(value: Any) -> Any:
    if not isinstance(value, str | bool):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMBT]?)", str(value).upper())):
        raise ValueError(f"is a number, perhaps with K, M, B or T, as in 2.5B, not {value!r:.60}.")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def _starting_at_zero(value: Any) -> Any:
    if isinstance(value, dict) and not (
        "0" in map(str, value) and all(str(one).isdecimal() for one in value)
    ):
        raise ValueError("a schedule maps step counts to sizes and starts at 0, as in {0: 32, 800: 64}.")
    return value


def _steps_or_ranges(value: Any) -> Any:
    listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
    for one in listed:
        ends = list(one) if isinstance(one, list | tuple) else [one, one]
        if not (len(ends) == 2 and all(type(end) is int for end in ends) and 1 <= ends[0] <= ends[1]):
            raise ValueError(f"lists steps from 1 and ranges, as in [54, [60, 65]], not {one!r:.60}.")
    return listed


Rows = Annotated[int, Field(gt=0, le=100_000_000)]
TokenCount = Annotated[int, Field(gt=0, le=10**18), BeforeValidator(_token_count, float | str)]
BatchSize = Annotated[Rows | dict[int, Rows], BeforeValidator(_starting_at_zero)]
StepRanges = Annotated[
    list[int | tuple[int, int]], BeforeValidator(_steps_or_ranges, list[int | tuple[int, int]] | int | None)
]


def as_ranges(listed: list[int | tuple[int, int]]) -> list[range]:
    """Sorted, with those that touch or overlap joined."""
    ranges: list[range] = []
    for first, last in sorted((one, one) if isinstance(one, int) else one for one in listed):
        if ranges and first <= ranges[-1].stop:
            ranges[-1] = range(ranges[-1].start, max(ranges[-1].stop, last + 1))
        else:
            ranges.append(range(first, last + 1))
    return ranges


class SkipSpikes(Section):
    threshold: PositiveFloat = 6
    """A spike is this many standard deviations above the recent steps' loss or gradient norm."""
    max_in_a_row: PositiveInt = 10
    """After this many skipped steps in a row, the higher level is accepted and training goes on."""
    max_rollbacks: NonNegativeInt = 3
    """How often the run may go back to a checkpoint after diverging."""
