"""How far a difference between two models could be an accident of the sample."""

from typing import NamedTuple

import numpy as np

from rayapp.evaluation.task import Ratio

_RESAMPLES = 2000


class Difference(NamedTuple):
    """With its 95% interval, unless there was only one unit to draw."""

    difference: float
    low: float | None
    high: float | None


def paired_difference(first: Ratio, second: Ratio) -> Difference:
    """The second less the first. Both are scored on the same units in every resample."""
    count, rng, difference = len(first.above), np.random.default_rng(0), second.over() - first.over()
    if count < 2:
        return Difference(difference, None, None)
    draws = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
    with np.errstate(invalid="ignore"):  # A resample may hold no scored token.
        resampled = [second.over(units) - first.over(units) for units in draws]
    return Difference(difference, *np.nanpercentile(resampled, [2.5, 97.5]).tolist())
