"""The trials of a `hyperopt` section, on the scheduler that recipes' sweeps use."""

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from rayapp import storage
from rayapp.cluster import Failure, Fitter, TrialFunction
from rayapp.cluster.local import LocalCluster
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.runs.events import EpochDone, Event, EventHandler, Started
from rayapp.sweeps.folder import Trial
from rayapp.sweeps.results import describe
from rayapp.sweeps.scheduler import Scheduler
from rayapp.tabular.config.schema import Config
from rayapp.tabular.console import Console
from rayapp.tabular.data.cache import encoding_settings
from rayapp.tabular.data.preparation import Prepared
from rayapp.tabular.evaluation.predicting import predict
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.sweep.space import TableSpace
from rayapp.tabular.training.fitting import fit
from rayapp.tabular.training.history import EpochHistory
from rayapp.tabular.training.job import TableJob

_DEFAULT_MAX_T = 100


class Outcome(NamedTuple):
    finished: bool
    training_stats: dict[str, Any] | None = None
    """None if the trial was stopped within its first epoch."""
    eval_stats: dict[str, Any] | None = None


class TableSearch(Scheduler):
    def __init__(
        self,
        space: TableSpace,
        base: TableJob,
        prepare: Callable[[Config], Prepared],
        machines: Settings,
        console: Console,
        verbosity: int,
    ) -> None:
        """Each trial is the `base` job with its own config, in a folder inside that job's."""
        trials = [Trial(number, values) for number, values in enumerate(space.trials, 1)]
        super().__init__(trials, list(trials), machines.max_failures, space.settings.executor.time_budget_s)
        self._space, self._settings, self._base, self._prepare = space, space.settings, base, prepare
        self._machines, self._console, self._verbosity = machines, console, verbosity
        self._sign = 1 if self._settings.goal == "minimize" else -1
        self._started_at: dict[str, float] = {}
        self._results: dict[str, dict[str, Any]] = {}
        self.models: dict[str, ModelFolder] = {}

    def begin(self, name: str) -> TrialFunction[Outcome]:
        config = self._space.config(self.in_flight[name].values)
        # Trials share their encoded data until one differs in its preprocessing.
        if encoding_settings(config) != encoding_settings(self._base.config):
            self._base = replace(self._base, config=config, data=self._prepare(config))
        if name not in self.models:  # Any files in its folder are left from an earlier search.
            storage.remove_folder(self._base.folder.path(name))
            self.models[name] = ModelFolder(self._base.folder.path(name, "model"))
        self.mark_running(name)
        self._started_at.setdefault(name, time.monotonic())
        job = replace(self._base, config=config, folder=self.models[name])
        return functools.partial(_train_and_evaluate, job, self._settings.split, self._machines)

    def handle_event(self, name: str, event: Event) -> None:
        self._console.training |= isinstance(event, Started)
        if not isinstance(event, EpochDone):
            return
        trial, rules = self.in_flight[name], self._settings.executor.scheduler
        score = self._ranking_metric(event.metrics)
        if self._verbosity == 3:
            self._console.note(f"{name}  epoch {event.epoch}  {self._settings.metric} {score:.4f}")
        if rules.type == "fifo" or trial.status != "running":
            return
        seconds = time.monotonic() - self._started_at[name]
        reached = event.epoch if rules.time_attr == "training_iteration" else seconds
        rung = math.floor(math.log(reached / rules.grace_period, rules.reduction_factor) + 1e-9)
        if reached >= (rules.max_t or _DEFAULT_MAX_T) or (
            rung >= 0 and self._falls_behind(trial, rung, self._sign * score, rules.reduction_factor)
        ):
            self._set(trial, "stopped")

    def end(self, name: str, result: Outcome | None, failure: Failure | None) -> None:
        stopped, trial = self.must_stop(name), self.in_flight.pop(name)
        if failure and isinstance(failure.error, OSError) and not failure.retryable:
            raise failure.error  # Every other trial would fail in the same way.
        if not (result and (result.finished or stopped)):
            self._retry_or_fail(trial, failure)
            if trial.status != "paused":
                self._console.warn(f"{name}, with {describe(trial.values)}, failed: {trial.reason}")
        elif result.training_stats:
            curve = self._ranking_metric(result.training_stats)
            score = min(curve, key=lambda value: self._sign * value)
            self._results[name] = {
                "parameters": trial.values,
                "metric_score": score,
                "training_stats": result.training_stats,
                "eval_stats": result.eval_stats,
            }
            if self._verbosity >= 2:
                summary = f"{self._settings.metric} {score:.4f} in {len(curve)} epochs"
                self._console.note(f"{name}  {summary}, with {describe(trial.values)}")

    def ranked(self) -> dict[str, dict[str, Any]]:
        """The result of each trial that has a score, best first."""
        scores = {name: self._sign * result["metric_score"] for name, result in self._results.items()}
        return {name: self._results[name] for name in sorted(scores, key=lambda name: (scores[name], name))}

    def _ranking_metric(self, by_split: dict[str, Any]) -> Any:
        """The metric that ranks trials, from the training split if the chosen one has no rows."""
        by_output = by_split.get(self._settings.split) or by_split["training"]
        return by_output[self._settings.output_feature][self._settings.metric]


def _train_and_evaluate(
    job: TableJob,
    split: str,
    machines: Settings,
    fitter: Fitter,
    on_event: EventHandler,
    stop: threading.Event,
) -> Outcome:
    finished, history = fit(job, fitter, on_event, stop), EpochHistory(job)
    if not history.epochs:
        return Outcome(False)
    rows = job.data.rows(split if len(job.data.splits[split]) else "training")
    # In this process, which has a GPU only if it was the trial's one worker.
    accelerator = "cpu" if machines.accelerator == "cpu" else "auto"
    here = LocalCluster(machines.model_copy(update={"accelerator": accelerator, "devices": None}))
    predictions = predict(job.prediction_request(), rows, here)
    return Outcome(finished, history.curves(), predictions.statistics(job.folder))
