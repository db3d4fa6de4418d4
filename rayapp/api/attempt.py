"""One attempt at a run, on one worker: load the checkpoint, run the loop, export the model."""

import math
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch

from rayapp.api.recorder import Recorder, Silent
from rayapp.api.worker import Assignment
from rayapp.cluster import Worker
from rayapp.data.batches import Share
from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import fitted_config
from rayapp.models.export import export_trained
from rayapp.planning.target import Target
from rayapp.planning.verdicts import choose_micro_batch
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunResult
from rayapp.training import checkpoints, hardware, loop
from rayapp.training.events import Started, mean_loss
from rayapp.training.group import Group, join
from rayapp.training.learner import Learner
from rayapp.training.parallel import whole_weights
from rayapp.training.restoring import FROZEN_SUM, require_same_base
from rayapp.training.saver import Saver
from rayapp.training.setup import set_up

_SAVE_GRACE_SECONDS = 60
_LONGEST_EXPORT = timedelta(days=2)


def attempt(
    assignment: Assignment, worker: Worker, checkpoint: Checkpoint | None, batches: Iterator[Share]
) -> RunResult | None:
    settings = assignment.recipe.cluster
    sharded = settings.parallelism != "ddp"
    device = hardware.claim(worker.device, worker.threads, settings.gpu_memory_limit, sharded)
    with join(worker.rank, worker.workers, device, worker.host, worker.from_first, always=sharded) as group:
        # With `hybrid`, a copy of the model never spans two nodes.
        team = math.gcd(*group.from_each(worker.workers_on_node))
        if sharded:
            group = group.sharded(team if settings.parallelism == "hybrid" else group.size)
        return _train_in(group, _target(worker, device, team), assignment, worker, checkpoint, batches)


def _target(worker: Worker, device: torch.device, team: int) -> Target:
    card = hardware.card_of(device)
    memory = card.memory_bytes if card else psutil.virtual_memory().total // worker.workers_on_node
    return Target(worker.workers, team, memory, card)


def _train_in(
    group: Group,
    target: Target,
    assignment: Assignment,
    worker: Worker,
    checkpoint: Checkpoint | None,
    batches: Iterator[Share],
) -> RunResult | None:
    recipe, run, reader = assignment.recipe, assignment.run, assignment.reader
    steps, position = reader.order.steps, checkpoints.Position()
    note = worker.post if group.rank == 0 else lambda _: None
    build.silence_transformers()
    config = fitted_config(recipe, reader.tokenizer)
    fitting = choose_micro_batch(recipe, config.to_dict(), reader, target, assignment.most_rows, note)
    group.wait_for_all("sized")
    micro_rows = min(group.from_each(fitting))  # Workers make as many passes, also if their devices differ.

    # A branch may have another optimizer, or weights that its parent's checkpoint lacks.
    resume_from = checkpoint.uri if checkpoint and checkpoint != assignment.branch_point else None
    with hardware.memory_faults_explained(0):
        learner, model, description = set_up(recipe, config, reader, group, micro_rows, resume_from, note)
        if checkpoint:
            position = _load(checkpoint, learner, bool(resume_from))
    validation = reader.read_validation(worker.rank, worker.workers)
    started = Started(position.step, steps, description, learner.micro_rows)

    with (
        hardware.memory_faults_explained(learner.micro_rows),
        Recorder(worker, assignment, started) if group.rank == 0 else Silent(worker) as reporter,
    ):
        saver = Saver(learner.state, group, run.checkpoints(recipe.train.keep_checkpoints), reporter)
        try:
            position, scores = loop.train(
                learner,
                batches,
                validation,
                reporter,
                saver,
                recipe.train,
                position,
                steps,
                assignment.also_validate,
            )
        except Exception as error:
            if group.size == 1 or isinstance(error, UserError):  # Otherwise a worker's part may never come.
                saver.settle(_SAVE_GRACE_SECONDS)
            raise
        if position.step < steps:
            return None
        if scores is None:  # An earlier attempt took the last step.
            scores = learner.evaluate(validation)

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
    group.wait_for_all("exported", _LONGEST_EXPORT)
    group.sum([0])  # The first worker holds the store, and must not leave before the others have heard.
    return result


def _load(checkpoint: Checkpoint, learner: Learner, resuming: bool) -> checkpoints.Position:
    state, kept = learner.state(), learner.objective.kept
    for name in learner.objective.saved_weights() if resuming else ():  # `set_up` has loaded them.
        del state[name]
    found = float(kept.get(FROZEN_SUM, 0))
    position = checkpoints.load(checkpoint.uri, state, optional=kept if resuming else state)
    require_same_base(
        found, float(kept.get(FROZEN_SUM, 0)), checkpoint, ", or choose another name to start afresh"
    )
    return position
