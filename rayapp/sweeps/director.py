"""Decides which trial comes next and which stops, and keeps the ledger up to date."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from rayapp import storage
from rayapp.errors import Damaged, Diverged, ModelTooLarge, OutOfMemory, UserError, brief
from rayapp.runs.checkpoints import DamagedCheckpoint
from rayapp.runs.events import Saved, Started, StepDone
from rayapp.runs.folder import RunResult
from rayapp.sweeps import asha
from rayapp.sweeps.ledger import BROKEN, MENDABLE, UNFINISHED, Ledger, Status, Trial
from rayapp.sweeps.plans import Plans, TrialPlan
from rayapp.sweeps.proposals import Listed, Proposals


class Director:
    """A trial is in flight from `next` to `end`."""

    def __init__(self, ledger: Ledger, plans: Plans, on_skip: Callable[[Trial], None]) -> None:
        self._ledger, self._plans, self._on_skip = ledger, plans, on_skip
        self._settings, self._base = plans.space.settings, plans.space.base
        self.interrupted = threading.Event()
        self.trials = ledger.trials()
        self.in_flight: dict[str, tuple[Trial, TrialPlan]] = {}
        self._failures: Counter[str] = Counter()
        self._seconds_before = max((trial.sweep_seconds for trial in self.trials), default=0)
        self._began: float | None = None
        self._proposals = self._make_proposals()
        self._due = [trial for trial in self.trials if trial.status in (*UNFINISHED, *MENDABLE)]
        halving = self._settings.scheduler == "asha"
        stopped = [trial for trial in self.trials if trial.status == "stopped"]
        self._due += asha.stopped_in_vain(self.trials) if halving else stopped

    @property
    def left(self) -> int:
        """Trials that are still to be started, at most."""
        return len(self._due) + self._proposals.left

    @property
    def out_of_time(self) -> bool:
        return self._settings.minutes is not None and self._seconds() >= 60 * self._settings.minutes

    @property
    def halted(self) -> bool:
        return self.interrupted.is_set() or self.out_of_time

    def next(self) -> Trial | None:
        while self.left and not self.halted:
            if trial := self._due.pop(0) if self._due else self._propose():
                self.in_flight[trial.name] = trial, self._plans.of(trial)
                self._set(trial, "waiting")
                return trial
        return None

    def begin(self, name: str) -> None:
        """Time counts from the first, and not while a cluster is waited for."""
        self._began = self._began or time.monotonic()
        self._set(self.in_flight[name][0], "running")

    def hear(self, name: str, event: Any) -> None:
        trial, plan = self.in_flight[name]
        if isinstance(event, Started):
            trial.steps = event.taken
        elif isinstance(event, Saved):
            self._failures[name] = 0
            self._save(trial)
        elif isinstance(event, StepDone):
            trial.steps, trial.first_loss = event.step, trial.first_loss or event.loss
            if event.validation_loss_by_source and trial.status == "running":
                self._judge(
                    trial,
                    plan,
                    event.step,
                    plan.score(event.validation_loss_by_source, event.validation_metrics),
                )

    def must_stop(self, name: str) -> bool:
        return self.halted or self.in_flight[name][0].status != "running"

    def end(self, name: str, result: RunResult | None, error: Exception | None, retryable: bool) -> None:
        """Neither a result nor an error if it was stopped. `retryable` errors are faults of the machines."""
        trial, plan = self.in_flight.pop(name)
        # The storage would fail every other trial too. Nor is damage a verdict on a trial's values.
        if isinstance(error, OSError | Damaged | DamagedCheckpoint) and not retryable:
            raise error
        if result and trial.status != "diverged":
            trial.steps = trial.scored_at = result.steps
            trial.score = plan.score(result.validation_loss_by_source, result.validation_metrics)
            self._set(trial, "completed")
        elif trial.status not in UNFINISHED:
            self._save(trial)
        elif not error or (retryable and self._failures[name] < self._base.cluster.max_failures):
            self._failures[name] += bool(error)
            self._due.append(trial)
            self._set(trial, "paused", _reason(error) if error else "")
        else:
            self._set(trial, _status_after(error), _reason(error))
        self.tidy(trial)
        waiting = {trial.name for trial in self._due} | self.in_flight.keys()
        self._due += [trial for trial in asha.stopped_in_vain(self.trials) if trial.name not in waiting]

    def tidy(self, trial: Trial) -> None:
        """Checkpoints are for resuming, and those of a dozen trials would fill a disk."""
        if trial.status not in (*UNFINISHED, *MENDABLE) and self._base.train.keep_checkpoints != "all":
            self._ledger.run_of(trial).checkpoints().remove_all()

    def _judge(self, trial: Trial, plan: TrialPlan, step: int, score: float) -> None:
        trial.score, trial.scored_at, rung = score, step, plan.rungs.get(step)
        if plan.is_hopeless(score, trial.first_loss):
            self._set(
                trial, "diverged", f"Its score at step {step:,} is {score:,.1f}, far worse than guessing."
            )
            return
        if rung is not None and rung not in trial.rungs:  # A resumed trial may pass a rung again.
            trial.rungs[rung] = score
            halving = self._settings.scheduler == "asha"
            if halving and asha.falls_behind(trial, rung, self.trials, self._settings.reduction):
                self._set(trial, "stopped")
                return
        self._save(trial)

    def _propose(self) -> Trial | None:
        if (values := self._proposals.take(self.trials)) is None:
            return None
        trial = Trial(self.trials[-1].number + 1 if self.trials else 1, values)
        self.trials.append(trial)
        # Whatever is there belongs to a trial whose record was deleted.
        storage.remove_folder(self._ledger.run_of(trial).uri)
        if obstacle := self._plans.obstacle(values):
            self._set(trial, "skipped", obstacle)
            self._on_skip(trial)
            return None
        return trial

    def _make_proposals(self) -> Proposals:
        arguments = self._settings, self._base.seed, self._plans.obstacle, self.trials
        if self._settings.search != "optuna":
            return Listed(*arguments)
        from rayapp.sweeps.optuna_search import OptunaSearch

        return OptunaSearch(*arguments)

    def _set(self, trial: Trial, status: Status, reason: str = "") -> None:
        trial.status, trial.reason = status, reason
        if status in BROKEN:
            trial.score = None
        self._save(trial)

    def _save(self, trial: Trial) -> None:
        trial.sweep_seconds = self._seconds()
        self._ledger.save(trial)

    def _seconds(self) -> float:
        return self._seconds_before + (time.monotonic() - self._began if self._began else 0)


def _status_after(error: Exception) -> Status:
    if isinstance(error, Diverged):
        return "diverged"
    return "out_of_memory" if isinstance(error, OutOfMemory | ModelTooLarge) else "failed"


def _reason(error: Exception) -> str:
    if isinstance(error, Diverged):  # Its advice is for a single run.
        return f"{str(error).partition(': ')[0]}."
    if isinstance(error, UserError):
        return str(error)
    return brief(error)
