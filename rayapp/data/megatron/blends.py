"""Megatron's blends: how many samples each source gives, and in which order. K: sources, N: lanes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayapp.data.megatron.samples import normalised
from rayapp.errors import UserError

# The limit for sources times lanes. Arrays of this size stay in the processor's cache.
_CELLS = 1 << 15


class BlendIndices(NamedTuple):
    sources: np.ndarray
    items: np.ndarray
    """The index of each sample within its source."""


class BlendPlan(NamedTuple):
    """`weights` are not normalised, and `size` is the number of samples wanted."""

    sources: int
    weights: Sequence[float] | None
    size: int | None
    surplus: float

    @property
    def is_single(self) -> bool:
        return self.sources == 1 and self.weights is None

    def requests(self) -> list[int | None]:
        """The number of samples to build of each source, or None for one epoch."""
        if self.weights is None:
            return [self.size if self.is_single else None] * self.sources
        return [math.ceil(quota * (1 + self.surplus)) for quota in self._quotas()]

    def length(self, counts: Sequence[int]) -> int:
        """The blend's number of samples, given the number that each source has."""
        if self.weights is not None:
            return sum(self._quotas())
        return sum(counts) if self.size is None else min(self.size, sum(counts))

    def indices(self, counts: Sequence[int], names: Sequence[str], length: int) -> BlendIndices:
        if self.weights is None and 0 in counts:
            raise UserError(f"{names[counts.index(0)]} is too short for one sample, so it cannot be blended.")
        indices = greedy(normalised(counts if self.weights is None else normalised(self.weights)), length)
        for name, count, taken in zip(names, counts, np.bincount(indices.sources).tolist(), strict=False):
            if taken > count:
                raise UserError(
                    f"The blend takes {taken:,} samples from {name}, which was built with {count:,}. "
                    "Raise mid_level_dataset_surplus."
                )
        return indices

    def _quotas(self) -> list[int]:
        if self.size is None:
            raise UserError("A blend with weights needs a size.")
        return [math.ceil(self.size * share) for share in normalised(self.weights or ()).tolist()]


def greedy(weights_K: np.ndarray, length: int) -> BlendIndices:
    """Megatron's order: each sample comes from the source that is furthest behind its share.

    Each choice depends on all before it, and a Python loop would take minutes. So the order is cut into lanes
    that advance together, each from a guess of the counts at its start. The rule soon forgets a wrong guess.
    A lane that did not start where the one before it ended is run again.
    """
    lanes = max(1, min(2 * math.isqrt(length), _CELLS // len(weights_K), length // 256))
    span = -(-length // lanes)
    firsts_N, lead = np.arange(lanes) * span, span // 8
    starts_KN = np.zeros((len(weights_K), lanes), np.float64)
    earlier_N = firsts_N[1:] - lead
    starts_KN[:, 1:] = _advance(weights_K, _guess(weights_K, earlier_N), earlier_N, lead)[0]
    ends_KN, sources, items = _advance(weights_K, starts_KN, firsts_N, span)
    while len(wrong := 1 + np.flatnonzero((starts_KN[:, 1:] != ends_KN[:, :-1]).any(0))):
        starts_KN[:, wrong] = ends_KN[:, wrong - 1]
        ends_KN[:, wrong], sources[:, wrong], items[:, wrong] = _advance(
            weights_K, starts_KN[:, wrong], firsts_N[wrong], span
        )
    return BlendIndices(sources.T.ravel()[:length], items.T.ravel()[:length])


def _guess(weights_K: np.ndarray, steps_N: np.ndarray) -> np.ndarray:
    """Guesses the counts after so many steps: the exact shares, rounded so that they add up."""
    shares_KN = weights_K[:, None] * steps_N
    counts_KN = np.floor(shares_KN)
    ranks_KN = (counts_KN - shares_KN).argsort(0).argsort(0)
    return counts_KN + (ranks_KN < steps_N - counts_KN.sum(0))


def _advance(
    weights_K: np.ndarray, counts_KN: np.ndarray, firsts_N: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runs every lane for some steps. Returns the new counts, and each step's sources and items."""
    (count, lanes), counts_KN = counts_KN.shape, counts_KN.copy(order="C")
    sources = np.empty((steps, lanes), np.int16)
    items = np.empty((steps, lanes), np.min_scalar_type(-int(firsts_N.max(initial=0)) - steps - (1 << 16)))
    errors_KN, cells, lane_N = np.empty_like(counts_KN), counts_KN.ravel(), np.arange(lanes)
    earliness_K1, times_N = np.arange(count, 0, -1, dtype=np.int16)[:, None], firsts_N.astype(np.float64)
    for step in range(steps):
        np.multiply(weights_K[:, None], times_N if step else np.maximum(times_N, 1), out=errors_KN)
        errors_KN -= counts_KN
        # argmax is slow across long rows, and this is slow across short ones.
        if lanes > 64:
            chosen_N = count - ((errors_KN == errors_KN.max(0)) * earliness_K1).max(0).astype(np.intp)
        else:
            chosen_N = errors_KN.argmax(0)
        cell_N = chosen_N * lanes + lane_N
        sources[step] = chosen_N
        items[step] = taken_N = cells.take(cell_N)
        cells[cell_N] = taken_N + 1
        times_N += 1
    return counts_KN, sources, items
