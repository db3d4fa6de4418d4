"""What every sweep does with its trials: queue them, stop them early, retry them, and keep to a time limit."""

import math
import threading
import time
from collections import Counter

from rayapp.cluster import Failure
from rayapp.errors import Diverged, ModelTooLarge, OutOfMemory, brief
from rayapp.sweeps import asha
from rayapp.sweeps.folder import UNSCORED, Status, Trial


class Scheduler:
    """The common part of a `cluster.Search`. A trial is in flight from `next` to `end`."""

    def __init__(
        self, trials: list[Trial], queue: list[Trial], max_failures: int, max_seconds: float | None
    ) -> None:
        self.trials, self._queue = trials, queue
        self.in_flight: dict[str, Trial] = {}
        self.interrupted = threading.Event()
        self._max_failures, self._max_seconds = max_failures, max_seconds or math.inf
        self._failures: Counter[str] = Counter()
        self._earlier_seconds = max((trial.sweep_seconds for trial in trials), default=0)
        self._began: float | None = None

    @property
    def left(self) -> int:
        """The most trials that are still to be started."""
        return len(self._queue)

    @property
    def seconds(self) -> float:
        """Time counts from the first trial, so waiting for a cluster costs none."""
        return self._earlier_seconds + (time.monotonic() - self._began if self._began else 0)

    @property
    def out_of_time(self) -> bool:
        return self.seconds >= self._max_seconds

    @property
    def halted(self) -> bool:
        return self.interrupted.is_set() or self.out_of_time

    @property
    def has_more(self) -> bool:
        return bool(self.left) and not self.halted

    def next(self) -> str | None:
        while self.has_more:
            if trial := self._take():
                self.in_flight[trial.name] = trial
                self._set(trial, "waiting")
                return trial.name
        return None

    def mark_running(self, name: str) -> None:
        self._began = self._began or time.monotonic()
        self._set(self.in_flight[name], "running")

    def must_stop(self, name: str) -> bool:
        return self.halted or self.in_flight[name].status != "running"

    def _take(self) -> Trial | None:
        return self._queue.pop(0)

    def _falls_behind(self, trial: Trial, rung: int, score: float, reduction: int) -> bool:
        """Record a score at an ASHA rung. A resumed trial may pass a rung again, and is not compared twice."""
        if rung in trial.rungs:
            return False
        trial.rungs[rung] = score
        return asha.falls_behind(trial, rung, self.trials, reduction)

    def _retry_or_fail(self, trial: Trial, failure: Failure | None) -> None:
        """Queue a trial again if it was only paused, or if a machine failed and retries are left."""
        reason = self._reason(failure.error) if failure else ""
        if not failure or (failure.retryable and self._failures[trial.name] < self._max_failures):
            self._failures[trial.name] += bool(failure)
            self._queue.append(trial)
            self._set(trial, "paused", reason)
        elif isinstance(failure.error, OutOfMemory | ModelTooLarge):
            self._set(trial, "out_of_memory", reason)
        else:
            self._set(trial, "diverged" if isinstance(failure.error, Diverged) else "failed", reason)

    def _reason(self, error: Exception) -> str:
        return brief(error)

    def _set(self, trial: Trial, status: Status, reason: str = "") -> None:
        trial.status, trial.reason = status, reason
        if status in UNSCORED:
            trial.score = None
        self._save(trial)

    def _save(self, trial: Trial) -> None:
        """A sweep that can be resumed stores the trial here."""
