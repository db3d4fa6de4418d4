"""What workers report to the driver. Plain values, so that a driver without torch can read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any


@dataclass(frozen=True)
class Started:
    taken: int
    steps: int
    description: str
    micro_batch_size: int


@dataclass(frozen=True)
class StepDone:
    step: int
    loss: float
    learning_rate: float
    workers: int
    tokens_per_second: float
    batch_hash: str
    grad_norm: float
    data_wait_seconds: float
    peak_memory_bytes: int
    peak_flops_share: float | None
    validation_loss_by_source: dict[str, float] | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The objective's own, such as the accuracy."""
    validation_metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def validation_loss(self) -> float | None:
        return mean_loss(self.validation_loss_by_source)


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class EpochDone:
    """A finished epoch of a table model, with its metrics."""

    epoch: int
    step: int
    metrics: dict[str, dict[str, dict[str, float]]]
    """By split, output and metric."""

    @property
    def scalars(self) -> dict[str, float]:
        return {
            f"{split}/{output}/{metric}": value
            for split, outputs in self.metrics.items()
            for output, metrics in outputs.items()
            for metric, value in metrics.items()
        }


Event = Started | StepDone | Saved | EpochDone | str
"""A string is a message for the user."""
EventHandler = Callable[[Event], None]


def mean_loss(by_source: dict[str, float] | None) -> float | None:
    """Every source counts alike, so that the mean does not move with the blend."""
    return fmean(by_source.values()) if by_source else None
