"""One attempt at a run, on one worker: load the checkpoint, run the loop, export the model."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import psutil

from rayapp.data.order.batches import WorkerBatch
from rayapp.models import build
from rayapp.models.config import config_for_tokenizer
from rayapp.models.export import export_trained
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.events import Started, mean_loss
from rayapp.runs.results import RunResult
from rayapp.training import hardware, loop
from rayapp.training.checkpoints import Position
from rayapp.training.group import WorkerGroup, joined
from rayapp.training.job import TrainingJob
from rayapp.training.parallel import whole_weights
from rayapp.training.planning.memory_limits import choose_micro_batch
from rayapp.training.planning.target import Target
from rayapp.training.reporter import Reporter, RunReporter
from rayapp.training.restoring import load_over_base
from rayapp.training.saver import Saver
from rayapp.training.setup import Setup, set_up
from rayapp.training.worker import Worker

_LONGEST_EXPORT = timedelta(days=2)


def attempt(
    job: TrainingJob, worker: Worker, checkpoint: Checkpoint | None, batches: Iterator[WorkerBatch]
) -> RunResult | None:
    """Returns None if the workers were asked to stop before the last step."""
    parallelism = job.recipe.cluster.parallelism
    with joined(worker, job.recipe.cluster.gpu_memory_limit, sharded=parallelism != "ddp") as group:
        # With `hybrid`, a copy of the model never spans two nodes.
        per_node = math.gcd(*group.all_gather_int(worker.workers_on_node))
        if parallelism != "ddp":
            group = group.sharded(per_node if parallelism == "hybrid" else group.size)
        # No local variable may hold the trainer: it must be freed before the group is destroyed.
        return _train(job, worker, group, batches, *_restore(job, worker, group, per_node, checkpoint))


def _train(
    job: TrainingJob,
    worker: Worker,
    group: WorkerGroup,
    batches: Iterator[WorkerBatch],
    setup: Setup,
    position: Position,
) -> RunResult | None:
    recipe, reader, steps = job.recipe, job.reader, job.reader.order.steps
    trainer, model, description = setup
    validation = reader.read_validation(worker.rank, worker.workers)
    started = Started(position.step, steps, description, trainer.micro_batch_size)

    with (
        hardware.memory_errors_explained(trainer.micro_batch_size),
        RunReporter(worker, job, started) if group.rank == 0 else nullcontext(Reporter(worker)) as reporter,
    ):
        saver = Saver(trainer.state, group, job.run.checkpoints(recipe.train.keep_checkpoints), reporter)
        with saver.finishing_on_error():
            position, scores = loop.train(
                trainer,
                batches,
                validation,
                reporter,
                saver,
                recipe.train,
                position,
                steps,
                job.also_validate,
            )
        if position.step < steps:
            return None
        scores = scores or trainer.evaluate(validation)  # An earlier attempt may have taken the last step.

    result = RunResult(job.run.uri, steps, position.tokens, mean_loss(scores.losses), *scores)
    _export(job, model, group, result)
    return result


def _restore(
    job: TrainingJob, worker: Worker, group: WorkerGroup, per_node: int, checkpoint: Checkpoint | None
) -> tuple[Setup, Position]:
    """Choose the micro-batch size, build the trainer, and load the checkpoint into it."""
    recipe, reader = job.recipe, job.reader
    note = worker.post if group.rank == 0 else lambda _: None
    build.silence_transformers()
    config = config_for_tokenizer(recipe, reader.tokenizer)
    card = hardware.card_of(group.device)
    memory = card.memory_bytes if card else psutil.virtual_memory().total // worker.workers_on_node
    target = Target(worker.workers, per_node, memory, card)
    size = choose_micro_batch(recipe, config.to_dict(), reader, target, job.max_micro_batch, note)
    group.barrier("sized")
    size = min(group.all_gather_int(size))  # All workers run as many micro-batches, whatever their devices.

    # A branch may have another optimizer, or weights that its parent's checkpoint lacks.
    resume_from = checkpoint.uri if checkpoint and checkpoint != job.branch_point else None
    with hardware.memory_errors_explained(0):
        setup = set_up(recipe, config, reader, group, size, resume_from, note)
        if not checkpoint:
            return setup, Position()
        state, objective = setup.trainer.state(), setup.trainer.objective
        for name in objective.saved_weights() if resume_from else ():  # `set_up` has loaded them.
            del state[name]
        optional = objective.extra_state if resume_from else state
        return setup, load_over_base(checkpoint, state, optional, ", or choose another name to start afresh")


def _export(job: TrainingJob, model: Any, group: WorkerGroup, result: RunResult) -> None:
    run, recipe, weights = job.run, job.recipe, whole_weights(model, group)
    if group.rank == 0:
        folders = run.tokens_folder, run.path("model"), run.path("adapter")
        export_trained(
            model, weights, recipe.model, job.reader.tokenizer, *folders, dtype=recipe.export.dtype
        )
        run.finish(result)
    else:
        deque(weights, maxlen=0)  # Takes part in each all-gather.
    # NCCL takes a worker that waits long to leave its group for one that hangs.
    group.barrier("exported", _LONGEST_EXPORT)
    group.sum([0])  # Rank 0 holds the store, and must not leave before the others have passed the barrier.
