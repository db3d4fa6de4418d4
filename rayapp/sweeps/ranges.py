"""The values of a swept key."""

import math
from collections.abc import Iterable
from typing import Any

from rayapp.recipe.sweep import Range
from rayapp.sweeps.folder import identity


def value_at(span: Range, share: float) -> Any:
    """The range's quantile function, for a share from 0 to 1."""
    if countable := span.listed or integer_range(span):
        return countable[min(int(share * len(countable)), len(countable) - 1)]
    return rounded(span, interpolate(*ends(span), share, log=bool(span.loguniform)))


def interpolate(low: float, high: float, share: float, log: bool) -> float:
    return low * (high / low) ** share if log else low + share * (high - low)


def share_at(span: Range, value: float) -> float:
    """The inverse of `value_at`, for a range that is not a list."""
    low, high = ends(span)
    if span.loguniform:
        return math.log(value / low) / math.log(high / low)
    return (value - low) / (high - low)


def points(span: Range, count: int) -> list[Any]:
    """A list without its repeats, or evenly spaced values from end to end."""
    if span.listed:
        return distinct(span.listed)
    shares = [index / (count - 1) for index in range(count)]
    if numbers := integer_range(span):
        return list(dict.fromkeys(numbers[round(share * (len(numbers) - 1))] for share in shares))
    return list(dict.fromkeys(value_at(span, share) for share in shares))


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({identity(value): value for value in values}.values())


def integer_range(span: Range) -> range | None:
    return range(span.integers[0], span.integers[1] + 1, *span.integers[2:]) if span.integers else None


def ends(span: Range) -> tuple[float, float]:
    if numbers := integer_range(span):
        return numbers[0], numbers[-1]
    found = span.loguniform or span.uniform
    assert found
    return found


def rounded(span: Range, value: float) -> float:
    """Round to three digits, as a person would in a recipe, or to more if the range is narrow."""
    low, high = ends(span)
    if on_end := [end for end in (low, high) if math.isclose(value, end)]:
        return on_end[0]
    digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), low), high)


def contains(span: Range, value: Any) -> bool:
    if span.listed:
        return value in span.listed
    if numbers := integer_range(span):
        return type(value) is int and value in numbers
    return is_number(value) and ends(span)[0] <= value <= ends(span)[1]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)
