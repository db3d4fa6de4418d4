"""What workers report to the driver. Plain values, so that a driver without torch can read them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rayapp.recipe.schedule import BatchSchedule


@dataclass(frozen=True)
class Started:
    taken: int
    steps: int
    description: str
    micro_batch_size: int
    parameters: tuple[int, int] = (0, 0)
    """All, and the trained ones."""
    batches: BatchSchedule | None = None

    def seconds_left(self, seconds: float, first: int, last: int) -> float:
        """If the steps after `first` up to `last` took `seconds`. A step's time follows its batch size."""
        rows = self.batches.rows_after if self.batches else int
        return seconds / (rows(last) - rows(first)) * (rows(self.steps) - rows(last))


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
    tokens: int = 0
    """Of all steps so far."""
    skipped: bool = False
    """Whether the step made no update. Only then may its loss and gradient norm be NaN or infinite."""
    loss_by_source: dict[str, float] = field(default_factory=dict)

    @property
    def validation_loss(self) -> float | None:
        return mean_loss(self.validation_loss_by_source)

    def record(self) -> dict[str, Any]:
        """Its line in metrics.jsonl."""
        record: dict[str, Any] = vars(self) | {"skipped": self.skipped or None}
        record |= validation_record(self.validation_loss_by_source, record.pop("validation_metrics"))
        record |= record.pop("metrics")
        del record["samples"]
        return {key: value for key, value in record.items() if is_reportable(value)}


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class Scored:
    """A checkpoint's scores on `evaluate.tasks`. They come some time after its step."""

    step: int
    scores: dict[str, float]
    """By `TASK/METRIC`."""
    lower_is_better: list[str]

    def cost(self, name: str) -> float:
        """A score with its sign such that lower is better."""
        return self.scores[name] if name in self.lower_is_better else -self.scores[name]


@dataclass(frozen=True)
class FlopsCounted:
    """What a token costs a trial's model, forward and backward."""

    per_token: float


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


class Fault(str):
    """A message about something that went wrong, and that the run goes on from."""


Event = Started | StepDone | Saved | Scored | FlopsCounted | EpochDone | str
"""A string is a message for the user."""
EventHandler = Callable[[Event], None]


def mean_loss(by_source: dict[str, float] | None) -> float | None:
    """Every source counts alike, so that the mean does not move with the blend."""
    return fmean(by_source.values()) if by_source else None


def validation_record(losses: dict[str, float] | None, metrics: dict[str, float]) -> dict[str, Any]:
    values = {"loss_by_source": losses, "loss": mean_loss(losses)} | metrics
    return {f"validation_{name}": value for name, value in values.items()}


def is_reportable(value: object) -> bool:
    """JSON has no NaN, and trackers refuse it."""
    if isinstance(value, dict):
        return bool(value) and all(map(is_reportable, value.values()))
    return math.isfinite(value) if isinstance(value, float) else value is not None
