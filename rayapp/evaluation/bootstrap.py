"""A paired bootstrap: how far a difference between two models could be an accident of the sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 2000


class Ratio(NamedTuple):
    """A score as one sum over another, with a term for each unit that the bootstrap may draw."""

    numerators: np.ndarray
    denominators: np.ndarray
    transform: Callable[[Any], Any] = np.asarray

    def value(self, units: Any = slice(None)) -> float:
        return float(self.transform(self.numerators[units].sum() / self.denominators[units].sum()))


def paired_difference(first: Ratio, second: Ratio) -> dict[str, float | None]:
    """The second score minus the first, with its 95% interval unless there is only one unit to draw."""
    count, rng, low, high = len(first.numerators), np.random.default_rng(0), None, None
    if count > 1:
        draws = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
        with np.errstate(invalid="ignore"):  # A resample may hold no scored token.
            resampled = [second.value(units) - first.value(units) for units in draws]
        low, high = np.nanpercentile(resampled, [2.5, 97.5]).tolist()
    return {"difference": second.value() - first.value(), "low": low, "high": high}
