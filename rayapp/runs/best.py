"""A run's validations: which was the best, and whether they have stopped improving."""

import math
from collections.abc import Container, Iterable
from typing import Any

from rayapp.errors import UserError
from rayapp.recipe import Recipe, Train
from rayapp.recipe.train import HIGHER_IS_BETTER
from rayapp.runs.folder import RunFolder
from rayapp.runs.metrics import read_metrics
from rayapp.runs.step_scores import StepScores


def validated_by(recipe: Recipe) -> Train:
    """The settings that validation goes by. A task's scores are no part of it."""
    return recipe.train.model_copy(update={"keep_best": False}) if recipe.best_task else recipe.train


class Validations:
    """Follows the lines of metrics.jsonl. After a resume it is made again from them, so it needs no state of its own."""

    def __init__(
        self, train: Train, records: Iterable[dict[str, Any]] = (), saved: Container[int] | None = None
    ) -> None:
        """`saved` has the steps among the `records` that still have a checkpoint."""
        self.metric = train.keep_best if isinstance(train.keep_best, str) else "loss"
        self.keeps_best, self._patience = bool(train.keep_best), train.early_stop
        self._sources: set[str] = set()
        self._costs: list[tuple[float, int, bool]] = []
        for record in records:
            self.add(record, saved is None or record["step"] in saved)

    def add(self, record: dict[str, Any], can_be_kept: bool = True) -> None:
        if not (losses := record.get("validation_loss_by_source")):
            return
        if (
            self._sources != losses.keys() and self.metric not in losses
        ):  # Means of other sources do not compare.
            self._sources, self._costs = set(losses), []
        self._costs.append((self.cost(record), record["step"], can_be_kept))

    def cost(self, record: dict[str, Any]) -> float:
        """The value that counts, with its sign such that lower is better."""
        costs = dict(record.get("validation_loss_by_source", {}))
        for key, value in record.items():
            name = key.removeprefix("validation_")
            if name != key and (name == "loss" or name.partition("/")[0] in HIGHER_IS_BETTER):
                costs[name] = costs[key] = value if name == "loss" else -value
        if self.metric not in costs:
            known = ", ".join(name for name in costs if not name.startswith("validation_"))
            raise UserError(
                f"train.keep_best: this run's validation has no {self.metric!r}. It has: {known}. "
                "For a task, set evaluate.tasks and evaluate.every."
            )
        return costs[self.metric]

    def best_step(self, until: float = math.inf) -> int | None:
        """The earliest step with the best value, of those that can be kept."""
        kept = [(cost, step) for cost, step, can_be_kept in self._costs if can_be_kept and step <= until]
        return min(kept)[1] if kept else None

    @property
    def exhausted(self) -> bool:
        """Whether `train.early_stop` validations have passed without a gain."""
        if not (self._patience and self._costs):
            return False
        return len(self._costs) - 1 - self._costs.index(min(self._costs)) >= self._patience


def best_step(run: RunFolder) -> int | None:
    """The step of the best validation so far. Without `train.keep_best`, its checkpoint may be gone."""
    if (result := run.result()) and result.best_step:
        return result.best_step
    frozen = run.frozen()
    if frozen.recipe.best_task:
        return StepScores(run, frozen.recipe, 0).best(run.checkpoints().steps())
    own = (record for record in read_metrics(run) if record["step"] > frozen.branch_step)
    saved = run.checkpoints().steps() if frozen.recipe.train.keep_best else None
    return Validations(frozen.recipe.train, own, saved).best_step()
