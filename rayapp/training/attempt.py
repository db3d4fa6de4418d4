"""One attempt at a run, on one worker: load the checkpoint, run the loop, export the model."""

import math
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch

from rayapp.data.order.batches import WorkerBatch
from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import fitted_config
from rayapp.models.export import export_trained
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.events import Started, mean_loss
from rayapp.runs.folder import RunResult
from rayapp.training import checkpoints, hardware, loop
from rayapp.training.group import WorkerGroup, join
from rayapp.training.job import TrainingJob
from rayapp.training.parallel import whole_weights
from rayapp.training.planning.target import Target
from rayapp.training.planning.verdicts import choose_micro_batch
from rayapp.training.recorder import Recorder, Silent
from rayapp.training.restoring import FROZEN_SUM, require_same_base
from rayapp.training.saver import Saver
from rayapp.training.setup import set_up
from rayapp.training.trainer import Trainer
from rayapp.training.worker import Worker

_SAVE_GRACE_SECONDS = 60
_LONGEST_EXPORT = timedelta(days=2)


def attempt(
    job: TrainingJob, worker: Worker, checkpoint: Checkpoint | None, batches: Iterator[WorkerBatch]
) -> RunResult | None:
    settings = job.recipe.cluster
    sharded = settings.parallelism != "ddp"
    device = hardware.claim(worker.device, worker.threads, settings.gpu_memory_limit, sharded)
    with join(worker.rank, worker.workers, device, worker.host, worker.broadcast, always=sharded) as group:
        # With `hybrid`, a copy of the model never spans two nodes.
        team = math.gcd(*group.all_gather_int(worker.workers_on_node))
        if sharded:
            group = group.sharded(team if settings.parallelism == "hybrid" else group.size)
        return _train_in(group, _target(worker, device, team), job, worker, checkpoint, batches)


def _target(worker: Worker, device: torch.device, team: int) -> Target:
    card = hardware.card_of(device)
    memory = card.memory_bytes if card else psutil.virtual_memory().total // worker.workers_on_node
    return Target(worker.workers, team, memory, card)


def _train_in(
    group: WorkerGroup,
    target: Target,
    job: TrainingJob,
    worker: Worker,
    checkpoint: Checkpoint | None,
    batches: Iterator[WorkerBatch],
) -> RunResult | None:
    recipe, run, reader = job.recipe, job.run, job.reader
    steps, position = reader.order.steps, checkpoints.Position()
    note = worker.post if group.rank == 0 else lambda _: None
    build.silence_transformers()
    config = fitted_config(recipe, reader.tokenizer)
    fitting = choose_micro_batch(recipe, config.to_dict(), reader, target, job.max_micro_batch, note)
    group.barrier("sized")
    micro_batch_size = min(
        group.all_gather_int(fitting)
    )  # Workers make as many passes, also if their devices differ.

    # A branch may have another optimizer, or weights that its parent's checkpoint lacks.
    resume_from = checkpoint.uri if checkpoint and checkpoint != job.branch_point else None
    with hardware.memory_faults_explained(0):
        trainer, model, description = set_up(
            recipe, config, reader, group, micro_batch_size, resume_from, note
        )
        if checkpoint:
            position = _load(checkpoint, trainer, bool(resume_from))
    validation = reader.read_validation(worker.rank, worker.workers)
    started = Started(position.step, steps, description, trainer.micro_batch_size)

    with (
        hardware.memory_faults_explained(trainer.micro_batch_size),
        Recorder(worker, job, started) if group.rank == 0 else Silent(worker) as reporter,
    ):
        saver = Saver(trainer.state, group, run.checkpoints(recipe.train.keep_checkpoints), reporter)
        try:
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
        except Exception as error:
            if group.size == 1 or isinstance(error, UserError):  # Otherwise a worker's part may never come.
                saver.settle(_SAVE_GRACE_SECONDS)
            raise
        if position.step < steps:
            return None
        if scores is None:  # An earlier attempt took the last step.
            scores = trainer.evaluate(validation)

    result = RunResult(run.uri, steps, position.tokens, mean_loss(scores.losses), *scores)
    if group.rank == 0:
        places = run.tokens_folder, run.path("model"), run.path("adapter")
        export_trained(
            model,
            whole_weights(model, group),
            recipe.model,
            reader.tokenizer,
            *places,
            dtype=recipe.export.dtype,
        )
        run.finish(result)
    else:
        deque(whole_weights(model, group), maxlen=0)
    # NCCL takes a worker that waits long to leave its group for one that hangs.
    group.barrier("exported", _LONGEST_EXPORT)
    group.sum([0])  # The first worker holds the store, and must not leave before the others have heard.
    return result


def _load(checkpoint: Checkpoint, trainer: Trainer, resuming: bool) -> checkpoints.Position:
    state, kept = trainer.state(), trainer.objective.kept
    for name in trainer.objective.saved_weights() if resuming else ():  # `set_up` has loaded them.
        del state[name]
    found = float(kept.get(FROZEN_SUM, 0))
    position = checkpoints.load(checkpoint.uri, state, optional=kept if resuming else state)
    require_same_base(
        found, float(kept.get(FROZEN_SUM, 0)), checkpoint, ", or choose another name to start afresh"
    )
    return position
