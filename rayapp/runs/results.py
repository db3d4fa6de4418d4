"""What training and evaluating return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scores:
    model: str
    scores: dict[str, Any]
    differences: dict[str, dict[str, float | None]]
    """For each score, its `difference` from the first model's, and the `low` and `high` of a 95% interval."""
    predictions: dict[str, Any]


def flat_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """A task's metrics get names such as `hellaswag/acc`."""
    flat: dict[str, Any] = {}
    for key, value in scores.items():
        of_task = isinstance(value, dict) and key != "files"
        flat |= {f"{key}/{metric}": one for metric, one in value.items()} if of_task else {key: value}
    return flat


@dataclass(frozen=True)
class RunResult:
    """A finished run. Validation losses are the objective's: for pretraining and SFT, nats per token."""

    folder: str
    steps: int
    tokens: int
    validation_loss: float | None
    """The plain mean over sources; None if nothing was held out."""
    validation_loss_by_source: dict[str, float]
    validation_metrics: dict[str, float] = field(default_factory=dict)
    """The objective's own, such as the accuracy, over the held-out rows of all sources."""
    scores: dict[str, list[Scores]] = field(default_factory=dict)
    """For each evaluation in the recipe: the model's scores, then the quantized model's."""
    initial_validation_loss: float | None = None
    """Before the run's first step. None too if the run began with an earlier release."""
    initial_validation_loss_by_source: dict[str, float] = field(default_factory=dict)
    initial_validation_metrics: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    """With `train.keep_best`, the step that the model and its validation are of."""
    stopped_early: bool = False

    @property
    def model_step(self) -> int:
        return self.best_step or self.steps
