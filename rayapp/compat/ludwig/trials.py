"""Hyperopt's trials as the cluster runs them: which comes next, and which stops."""

import functools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rayapp.cluster import Failure, Fitter, Job
from rayapp.cluster.local import LocalCluster
from rayapp.compat.ludwig.console import Console
from rayapp.errors import brief
from rayapp.recipe.schema import Cluster as Settings
from rayapp.runs.events import EpochDone, Started
from rayapp.sweeps import asha
from rayapp.sweeps.ledger import Trial
from rayapp.sweeps.results import describe
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.evaluation import predicting
from rayapp.tabular.training import training
from rayapp.tabular.training.job import TableJob, training_statistics

_LAST_RUNG = 100


class Outcome(NamedTuple):
    finished: bool
    training_stats: dict[str, Any] | None
    """None if it was stopped within its first epoch."""
    eval_stats: dict[str, Any] | None


class TableSearch:
    def __init__(
        self,
        settings: Hyperopt,
        values: list[dict[str, Any]],
        course_of: Callable[[Trial], TableJob],
        machines: Settings,
        console: Console,
        verbosity: int,
    ) -> None:
        self._settings, self._course_of, self._machines = settings, course_of, machines
        self._console, self._verbosity = console, verbosity
        self.trials = {(trial := Trial(number, one)).name: trial for number, one in enumerate(values, 1)}
        self.results: dict[str, dict[str, Any]] = {}
        self.interrupted = threading.Event()
        self._due = deque(self.trials)
        self._began: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._sign = 1 if settings.goal == "minimize" else -1

    @property
    def has_more(self) -> bool:
        return bool(self._due) and not self.halted

    @property
    def halted(self) -> bool:
        """Time counts from the first trial, and not while a cluster is waited for."""
        spent = time.monotonic() - next(iter(self._began.values()), math.inf)
        return self.interrupted.is_set() or spent >= (self._settings.executor.time_budget_s or math.inf)

    def next(self) -> str | None:
        return self._due.popleft() if self.has_more else None

    def begin(self, name: str) -> Job:
        job = self._course_of(self.trials[name])
        self.trials[name].status = "running"
        self._began.setdefault(name, time.monotonic())
        return functools.partial(_run, job, self._settings.split, self._machines)

    def hear(self, name: str, event: Any) -> None:
        self._console.training |= isinstance(event, Started)
        if not isinstance(event, EpochDone):
            return
        settings, trial = self._settings, self.trials[name]
        figures = event.figures.get(settings.split, event.figures["training"])
        score = figures[settings.output_feature][settings.metric]
        if self._verbosity == 3:
            self._console.note(f"{name}  epoch {event.epoch}  {settings.metric} {score:.4f}")
        if settings.executor.scheduler.type != "fifo" and trial.status == "running":
            self._judge(trial, event.epoch, self._sign * score)

    def must_stop(self, name: str) -> bool:
        return self.halted or self.trials[name].status != "running"

    def end(self, name: str, result: Outcome | None, failure: Failure | None) -> None:
        trial = self.trials[name]
        if failure and isinstance(failure.error, OSError) and not failure.retryable:  # All would fail so.
            raise failure.error
        if result and (result.finished or self.must_stop(name)):
            self._record(trial, result)
        elif not failure or (failure.retryable and self._failures[name] < self._machines.max_failures):
            self._failures[name] += bool(failure)
            self._due.append(name)
        else:
            trial.status, trial.reason = "failed", brief(failure.error)
            self._console.warn(f"{name}, with {describe(trial.values)}, failed: {trial.reason}")

    def ranked(self) -> list[str]:
        return sorted(self.results, key=lambda name: (self._sign * self.results[name]["metric_score"], name))

    def _judge(self, trial: Trial, epoch: int, score: float) -> None:
        rules = self._settings.executor.scheduler
        reached = (
            epoch if rules.time_attr == "training_iteration" else time.monotonic() - self._began[trial.name]
        )
        rung = math.floor(math.log(reached / rules.grace_period, rules.reduction_factor) + 1e-9)
        if reached >= (rules.max_t or _LAST_RUNG):
            trial.status = "stopped"
        elif rung >= 0 and rung not in trial.rungs:
            trial.rungs[rung] = score
            if asha.falls_behind(trial, rung, list(self.trials.values()), rules.reduction_factor):
                trial.status = "stopped"

    def _record(self, trial: Trial, outcome: Outcome) -> None:
        if not (statistics := outcome.training_stats):
            return
        settings = self._settings
        curve = (statistics[settings.split] or statistics["training"])[settings.output_feature][
            settings.metric
        ]
        score = min(curve) if settings.goal == "minimize" else max(curve)
        self.results[trial.name] = {
            "parameters": trial.values,
            "metric_score": score,
            "training_stats": statistics,
            "eval_stats": outcome.eval_stats,
        }
        if self._verbosity >= 2:
            self._console.note(
                f"{trial.name}  {settings.metric} {score:.4f} in {len(curve)} epochs, with {describe(trial.values)}"
            )


def _run(
    job: TableJob,
    split: str,
    machines: Settings,
    fitter: Fitter,
    on_event: Callable[[Any], None],
    stop: threading.Event,
) -> Outcome:
    finished = training.train(job, fitter, on_event, stop)
    if not (rounds := job.rounds()):
        return Outcome(False, None, None)
    rows = job.data.splits[split if len(job.data.splits[split]) else "training"]
    size = job.config.trainer.rows_per_evaluation(job.rows)
    request = predicting.Request(job.folder, size, None, job.threads, job.gpu_memory_limit)
    # This process, which has a GPU only if it was the trial's one worker.
    here = LocalCluster(
        machines.model_copy(
            update={"accelerator": "cpu" if machines.accelerator == "cpu" else "auto", "devices": None}
        )
    )
    return Outcome(
        finished,
        training_statistics(rounds),
        predicting.predict(request, rows, here).statistics(job.folder),
    )
