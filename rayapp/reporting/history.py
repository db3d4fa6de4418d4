"""Read a run's curves, restarts and totals from its folder, for the report."""

import bisect
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rayapp.reporting.curves import MAX_POINTS, Curve, smoothed
from rayapp.reporting.samples import read_replies
from rayapp.reporting.sizes import count_parameters, tokens_so_far
from rayapp.runs.best import best_step
from rayapp.runs.events import mean_loss, validation_record
from rayapp.runs.folder import RunFolder
from rayapp.runs.metrics import read_metrics, read_starts
from rayapp.runs.step_scores import latest_scores

TASKS = "tasks/"
"""What the names of the tasks' metrics begin with."""
OBJECTIVE_METRICS = [
    kind + name
    for name in ("accuracy", "pair_accuracy", "margin", "reward", "divergence")
    for kind in ("", "validation_")
]
_METRICS = {
    *("loss", "learning_rate", "grad_norm", "tokens_per_second", "expert_imbalance"),
    *OBJECTIVE_METRICS,
}


class Attempt(NamedTuple):
    """From a start of the workers to their last step that was kept, in seconds since 1970."""

    began: float
    ended: float
    step: int
    workers: int


class History:
    def __init__(self, run: RunFolder, label: str, points: int = MAX_POINTS) -> None:
        self.run, self.label, self.result = run, label, run.result()
        frozen, starts = run.frozen(), read_starts(run)
        self.recipe, self.corpus, self.branch_step = frozen.recipe, frozen.corpus, frozen.branch_step
        self.skipped: list[int] = []

        steps, times, tokens = array("d"), array("d"), array("d")
        # Steps and values alternate in one array, which takes far less memory than a list of pairs.
        series: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for record in read_metrics(run):
            steps.append(step := record["step"])
            times.append(record.get("time", 0))
            tokens.append(record.get("tokens", math.nan))
            self.skipped += [step] * bool(record.get("skipped"))
            for name, value in _values(record):
                series[name].extend((step, value))
        if result := self.result:
            initial = validation_record(
                result.initial_validation_loss_by_source, result.initial_validation_metrics
            )
            for name, value in _values(initial):  # After the steps that a branch has from its parent.
                index = 2 * bisect.bisect_right(series[name][::2], self.branch_step)
                series[name][index:index] = array("d", (self.branch_step, value))

        for scored in latest_scores(run):
            for name, value in scored.scores.items():
                series[f"{TASKS}{name}"].extend((scored.step, value))

        self.steps = int(steps[-1]) if steps else 0
        self.metrics = {name: _curve(name, values, points) for name, values in series.items()}
        """By the name in metrics.jsonl. A source's losses are `loss/SOURCE` and `validation_loss/SOURCE`."""
        self._steps = np.array([0, *steps])
        self._tokens = tokens_so_far(run, self.recipe, self.branch_step, self._steps, np.array([0, *tokens]))
        self.tokens = self.result.tokens if self.result else _whole(self._tokens[-1])

        losses = series.get("validation_loss", array("d"))
        validated = dict(zip(losses[::2], losses[1::2], strict=True))
        self.validation_loss = (
            self.result.validation_loss if self.result else validated.get(max(validated, default=0))
        )
        self.best_step = best_step(run)
        self.best_loss = None if self.best_step is None else validated.get(self.best_step)
        self.parameters = count_parameters(run, self.recipe, starts)
        self.replies = read_replies(run, self.steps)
        self.attempts = list(_attempts(starts, sorted(times)))
        self.restarts = self.attempts[1:]

    def tokens_at(self, steps: Sequence[float]) -> np.ndarray:
        """The tokens trained on up to each of `steps`, or NaN where that is not known."""
        return np.interp(steps, self._steps, self._tokens)

    @property
    def has_tokens(self) -> bool:
        """Whether the tokens of every step are known."""
        return bool(np.isfinite(self._tokens).all())

    @property
    def status(self) -> str:
        if not self.result:
            return "unfinished"
        return "stopped early" if self.result.stopped_early else "finished"


def _values(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    yield from ((name, record[name]) for name in record.keys() & _METRICS)
    for name in ("loss", "validation_loss"):
        by_source = record.get(f"{name}_by_source", {})
        yield from ((f"{name}/{source}", loss) for source, loss in by_source.items())
    if (mean := mean_loss(record.get("validation_loss_by_source"))) is not None:
        yield "validation_loss", mean


def _curve(name: str, steps_and_values: Sequence[float], points: int) -> Curve:
    keep_spikes = name.partition("/")[0] in ("loss", "validation_loss", "grad_norm")
    return smoothed(np.reshape(steps_and_values, (-1, 2)), points, keep_spikes)


def _whole(count: float) -> int | None:
    return int(count) if math.isfinite(count) else None


def _attempts(starts: list[dict[str, Any]], step_times: list[float]) -> Iterator[Attempt]:
    for start, following in zip(starts, [*(one["time"] for one in starts[1:]), np.inf], strict=False):
        kept = bisect.bisect_left(step_times, following)
        end = max(start["time"], step_times[kept - 1] if kept else 0)
        yield Attempt(start["time"], end, start["step"], start["workers"])
