"""Which source each row of a run comes from, in closed form."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from rayapp.data.permutation import key_of

Weights = dict[str, int]
"""Positive, in lowest terms, sorted by name."""


def whole_number_phases(phases: Mapping[int, Mapping[str, float]]) -> dict[int, Weights]:
    """Reduces the weights to lowest terms, so that 0.75:0.25 equals 3:1, and drops phases that change nothing."""
    canonical: dict[int, Weights] = {}
    previous = None
    for start, weights in sorted(phases.items()):
        exact = {name: Fraction(str(weight)) for name, weight in sorted(weights.items()) if weight > 0}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        divisor = math.gcd(*(weight.numerator for weight in exact.values()))
        current = {name: int(weight * scale / divisor) for name, weight in exact.items()}
        if current != previous:
            canonical[start] = previous = current
    return canonical


class Blend:
    """Assigns rows to sources by weight. `phases` maps a row to the weights that apply from it on."""

    def __init__(self, phases: Mapping[int, Mapping[str, float]], seed: int) -> None:
        self.phases = canonical = whole_number_phases(phases)
        self._starts = list(canonical)
        self._trees = [_Node(list(one.items()), key_of(seed, start)) for start, one in canonical.items()]
        self._taken_before: list[Counter[str]] = [Counter()]
        for tree, (start, end) in zip(self._trees, itertools.pairwise(self._starts), strict=False):
            self._taken_before.append(self._taken_before[-1] + tree.counts(end - start))

    def locate(self, row: int) -> tuple[str, int]:
        """The row's source, and how many earlier rows came from that source."""
        phase = bisect.bisect_right(self._starts, row) - 1
        name, taken = self._trees[phase].locate(row - self._starts[phase])
        return name, self._taken_before[phase][name] + taken

    def counts(self, rows: int) -> Counter[str]:
        """How many of the first `rows` rows come from each source."""
        phase = bisect.bisect_right(self._starts, rows) - 1
        return self._taken_before[phase] + self._trees[phase].counts(rows - self._starts[phase])


class _Node:
    """A binary tree of sources. The left half's share is rounded down, so each level is off by under one row."""

    def __init__(self, weights: list[tuple[str, int]], key: int) -> None:
        self._name = weights[0][0]
        self._total = sum(weight for _, weight in weights)
        self._children: tuple[_Node, _Node] | None = None
        if middle := len(weights) // 2:
            self._children = _Node(weights[:middle], key_of(key, 0)), _Node(weights[middle:], key_of(key, 1))
        # Without an offset, flooring would deny a small left half its row in every short phase.
        self._offset = key * self._total >> 64

    def _to_left(self, left: "_Node", rows: int) -> int:
        return (rows * left._total + self._offset) // self._total

    def locate(self, row: int) -> tuple[str, int]:
        if self._children is None:
            return self._name, row
        left, right = self._children
        before = self._to_left(left, row)
        return left.locate(before) if self._to_left(left, row + 1) > before else right.locate(row - before)

    def counts(self, rows: int) -> Counter[str]:
        if self._children is None:
            return Counter({self._name: rows})
        left, right = self._children
        to_left = self._to_left(left, rows)
        return left.counts(to_left) + right.counts(rows - to_left)
