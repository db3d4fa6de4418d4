"""One attempt at a run, on one worker: load the checkpoint, run the loop, write down what happens."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

import torch

from rayapp import storage
from rayapp.api.worker import Assignment
from rayapp.cluster import Worker
from rayapp.data.batches import Batch, BatchReader
from rayapp.errors import UserError
from rayapp.models.export import export
from rayapp.report.tensorboard import TensorBoard
from rayapp.runs.folder import RunFolder, RunResult
from rayapp.runs.metrics import MetricsLog
from rayapp.training import checkpoints, loop
from rayapp.training.events import Started, StepDone, mean_loss
from rayapp.training.group import Group, join
from rayapp.training.setup import set_up


def attempt(assignment: Assignment, worker: Worker, reader: BatchReader, batches: Iterator[Batch]) -> int:
    if worker.threads:
        torch.set_num_threads(worker.threads)
    with join(
        worker.rank, worker.workers, torch.device(worker.device()), worker.host, worker.from_first
    ) as group:
        try:
            return _train_in(group, assignment, worker, reader, batches)
        except torch.OutOfMemoryError:
            raise UserError(
                f"Worker {worker.rank} ran out of memory on {group.device}. Lower train.micro_batch_size, "
                "which changes no batch, or set train.activation_checkpointing=true."
            ) from None


def _train_in(
    group: Group, assignment: Assignment, worker: Worker, reader: BatchReader, batches: Iterator[Batch]
) -> int:
    recipe, run, tokenizer = assignment.recipe, assignment.run, assignment.corpus.tokenizer
    steps = reader.order.steps
    learner, model, description = set_up(recipe, tokenizer, group, worker.workers_on_node)
    position = loop.Position()
    if assignment.checkpoint:
        position = checkpoints.load(assignment.checkpoint.uri, learner.state(), group, assignment.branching)
    validation = reader.read_validation()
    reporter = (
        _Recorder(worker, run, Started(position.step, steps, description)) if group.rank == 0 else _Silent()
    )

    def save(reached: loop.Position) -> None:
        reporter.flush()
        checkpoints.save(group.from_first(run.new_checkpoint(reached.step)), learner.state(), reached, group)

    with closing(reporter):
        position, losses = loop.train(
            learner, batches, validation, reporter, save, recipe.train, position, steps
        )
    if position.step == steps:
        if losses is None:  # An earlier attempt took the last step.
            losses = learner.evaluate(validation)
        if group.rank == 0:
            export(model, storage.join(run.tokens_folder, tokenizer.folder), run.path("model"))
            run.finish(RunResult(run.uri, steps, position.tokens, mean_loss(losses), losses))
    return position.step


class _Silent:
    """The reporter of every worker but the first."""

    def step_done(self, done: StepDone) -> None: ...

    def stop_requested(self) -> bool:
        return False

    def flush(self) -> None: ...

    def close(self) -> None: ...


class _Recorder(_Silent):
    def __init__(self, worker: Worker, run: RunFolder, started: Started) -> None:
        self._worker = worker
        self._metrics = MetricsLog(run, started.taken)
        self._board = TensorBoard(run.path("tensorboard"), started.taken)
        worker.post(started)

    def step_done(self, done: StepDone) -> None:
        record = asdict(done) | {"validation_loss": done.validation_loss}
        self._metrics.add({key: value for key, value in record.items() if value not in (None, {})})
        self._board.add(done)
        self._worker.post(done)

    def stop_requested(self) -> bool:
        return self._worker.stop_requested()

    def flush(self) -> None:
        self._metrics.save_segment()
        self._board.flush()

    def close(self) -> None:
        self._metrics.close()
        self._board.close()
