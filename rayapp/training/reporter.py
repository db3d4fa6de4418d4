"""How the training loop reports its progress, and learns that it should stop."""

import time
from contextlib import suppress
from typing import Self

from rayapp.runs.events import Saved, Started, StepDone
from rayapp.runs.metrics import MetricsLog, record_samples, record_start
from rayapp.runs.replies import remove_replies
from rayapp.runs.step_scores import AwaitingScores, remove_scores
from rayapp.runs.tensorboard import TensorBoard
from rayapp.training.job import TrainingJob
from rayapp.training.worker import Worker


class Reporter:
    """The loop's callbacks. This base class records nothing, which suits every rank but 0."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def stop_requested(self) -> bool:
        return self._worker.stop_requested()

    def abandoned(self) -> bool:
        """Whether a stop needs no checkpoint."""
        return False

    def converged(self) -> bool:
        """Whether to stop early, after the step just reported. Every worker must give the same answer."""
        return False

    def step_done(self, done: StepDone) -> None: ...

    def saving(self, step: int) -> None:
        """Called on rank 0, in the thread that writes, just before a checkpoint becomes complete."""

    def saved(self, step: int) -> None:
        self._worker.post(Saved(step))


class RunReporter(Reporter):
    """On rank 0: writes the run's metrics and TensorBoard files, and posts events to the driver."""

    def __init__(self, worker: Worker, job: TrainingJob, started: Started) -> None:
        super().__init__(worker)
        self._job, run = job, job.run
        job.claim.require_held()
        run.checkpoints().remove_unfinished()
        self._metrics = MetricsLog(run, started.taken)
        remove_replies(run, started.taken)
        remove_scores(run, started.taken)
        if not (
            job.recipe.best_task and started.taken == started.steps
        ):  # Coming back to export is no restart.
            record_start(run, started.taken, worker.workers, started.parameters)
        self._board = TensorBoard(run.path("tensorboard"), started.taken)
        worker.post(started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        # After an error nothing is uploaded: the next attempt would be kept waiting, or overwritten.
        if kind in (None, AwaitingScores):
            self._metrics.close()
            self._board.flush()
        with suppress(OSError):
            self._board.close()

    def abandoned(self) -> bool:
        return bool(self._job.abandoned and self._job.abandoned())

    def step_done(self, done: StepDone) -> None:
        if done.samples:
            record_samples(self._job.run, done.step, done.samples)
        self._metrics.add(done.record() | {"time": round(time.time(), 3)})
        self._board.add(done)
        self._worker.post(done)

    def saving(self, step: int) -> None:
        self._job.claim.require_held()
        self._metrics.save_segment(step)
        self._board.flush()
