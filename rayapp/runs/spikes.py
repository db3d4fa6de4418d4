"""Tells a spike in the loss or the gradient norm from the noise of the steps before it."""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

WINDOW = 64
"""The steps whose noise a step is compared with."""
_LEVEL_STEPS = 8
# The median of |a - b|, for two draws from the standard normal distribution.
_MEDIAN_DIFFERENCE = 0.954


class Rise(NamedTuple):
    loss: float
    """As a share of the level."""
    norm_factor: float


# With large batches the noise is so low that a harmless rise is many standard deviations.
CLEAR, SEVERE = Rise(loss=0.1, norm_factor=3), Rise(loss=0.5, norm_factor=30)


class _Series:
    """Medians ignore earlier spikes, and the differences of neighbours ignore the trend."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_LEVEL_STEPS)
        self._differences: deque[float] = deque(maxlen=WINDOW)

    def add(self, value: float) -> None:
        if self._latest:
            self._differences.append(abs(value - self._latest[-1]))
        self._latest.append(value)

    @property
    def level(self) -> float:
        return median(self._latest) if len(self._latest) == _LEVEL_STEPS else math.inf

    def deviations(self, value: float) -> float:
        """How many standard deviations a value is above the level. 0 while there are too few steps."""
        if value <= (level := self.level):
            return 0.0
        return (value - level) / max(median(self._differences) / _MEDIAN_DIFFERENCE, 1e-9)


class SpikeDetector:
    def __init__(self, uses_loss: bool) -> None:
        """The loss of an objective that samples hovers around 0, and says nothing."""
        self._uses_loss, self._losses, self._log_norms = uses_loss, _Series(), _Series()

    def add(self, loss: float, grad_norm: float) -> None:
        if self._uses_loss:
            self._losses.add(loss)
        if grad_norm > 0:
            self._log_norms.add(math.log(grad_norm))

    def deviations(self, loss: float, grad_norm: float, least: Rise | None = CLEAR) -> float:
        """The larger of the two rises, in standard deviations. One that is below `least` counts as 0."""
        if not math.isfinite(loss + grad_norm):
            return math.inf
        log_norm, level = math.log(grad_norm) if grad_norm > 0 else -math.inf, self._losses.level
        if least and loss < level + least.loss * abs(level):
            loss = -math.inf
        if least and log_norm < self._log_norms.level + math.log(least.norm_factor):
            log_norm = -math.inf
        return max(self._losses.deviations(loss), self._log_norms.deviations(log_norm))


class Spike(NamedTuple):
    deviations: float
    step: int
    loss: float
    grad_norm: float
    skipped: bool


def worst_steps(records: Iterable[dict[str, Any]], count: int, uses_loss: bool) -> list[Spike]:
    """The steps that stand out most from those before them, worst first."""
    detector, spikes = SpikeDetector(uses_loss), []
    for record in records:
        loss, norm = (record.get(key, math.nan) for key in ("loss", "grad_norm"))
        if deviations := detector.deviations(loss, norm, least=None):
            spikes.append(Spike(deviations, record["step"], loss, norm, record.get("skipped", False)))
        if not record.get("skipped"):
            detector.add(loss, norm)
    return heapq.nsmallest(count, spikes, key=lambda one: (-one.deviations, one.step))
