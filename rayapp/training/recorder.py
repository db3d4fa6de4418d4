"""What a worker writes down and passes on while it trains."""

import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

from rayapp.runs.events import Saved, Started, StepDone
from rayapp.runs.metrics import MetricsLog, record_samples, record_start
from rayapp.runs.tensorboard import TensorBoard
from rayapp.training.job import TrainingJob
from rayapp.training.worker import Worker


class Silent:
    """For every worker but the first."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None: ...

    def stop_requested(self) -> bool:
        return self._worker.stop_requested()

    def abandoned(self) -> bool:
        return False

    def converged(self) -> bool:
        return False

    def step_done(self, done: StepDone) -> None: ...

    def saving(self, step: int) -> None: ...

    def saved(self, step: int) -> None: ...


class Recorder(Silent):
    def __init__(self, worker: Worker, job: TrainingJob, started: Started) -> None:
        super().__init__(worker)
        self._post, self._claim, run = worker.post, job.claim, job.run
        self._abandoned, self._run = job.abandoned, run
        self._claim.require_held()
        run.checkpoints().remove_unfinished()
        self._metrics = MetricsLog(run, started.taken)
        record_start(run, started.taken, worker.workers)
        self._board = TensorBoard(run.path("tensorboard"), started.taken)
        self._post(started)

    def __exit__(self, kind: type | None, *exception: object) -> None:
        # After an error nothing is uploaded: the next attempt would be kept waiting, or overwritten.
        if kind is None:
            self._metrics.close()
            self._board.flush()
        with suppress(OSError):
            self._board.close()

    def abandoned(self) -> bool:
        return bool(self._abandoned and self._abandoned())

    def step_done(self, done: StepDone) -> None:
        record: dict[str, Any] = asdict(done) | {
            "validation_loss": done.validation_loss,
            "time": round(time.time(), 3),
        }
        record |= record.pop("metrics")
        record |= {f"validation_{name}": value for name, value in record.pop("validation_metrics").items()}
        if samples := record.pop("samples"):
            record_samples(self._run, done.step, samples)
        self._metrics.add({key: value for key, value in record.items() if value not in (None, {})})
        self._board.add(done)
        self._post(done)

    def saving(self, step: int) -> None:
        self._claim.require_held()
        self._metrics.save_segment(step)
        self._board.flush()

    def saved(self, step: int) -> None:
        self._post(Saved(step))
