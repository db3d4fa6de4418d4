"""One attempt at a run, on one worker: load the checkpoint, run the loop, export the model."""

from collections import deque
from collections.abc import Iterator

from rayapp.api.recorder import Recorder, Silent
from rayapp.api.worker import Assignment
from rayapp.cluster import Worker
from rayapp.data.batches import Share
from rayapp.errors import UserError
from rayapp.models.export import export_trained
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


def attempt(
    assignment: Assignment, worker: Worker, checkpoint: Checkpoint | None, batches: Iterator[Share]
) -> RunResult | None:
    settings = assignment.recipe.cluster
    sharded = settings.parallelism != "ddp"
    device = hardware.claim(worker.device, worker.threads, settings.gpu_memory_limit, sharded)
    with join(worker.rank, worker.workers, device, worker.host, worker.from_first, always=sharded) as group:
        if sharded:
            group = group.sharded(worker.workers_on_node if settings.parallelism == "hybrid" else None)
        return _train_in(group, assignment, worker, checkpoint, batches)


def _train_in(
    group: Group,
    assignment: Assignment,
    worker: Worker,
    checkpoint: Checkpoint | None,
    batches: Iterator[Share],
) -> RunResult | None:
    recipe, run, reader = assignment.recipe, assignment.run, assignment.reader
    steps, position = reader.order.steps, checkpoints.Position()
    # A branch may have another optimizer, and its model is examined for its own settings, which takes weights.
    resuming = checkpoint not in (None, assignment.branch_point)
    with hardware.memory_faults_explained(0):
        learner, model, description = set_up(
            recipe, reader.tokenizer, group, worker.workers_on_node, assignment.most_rows, resuming, reader
        )
        if checkpoint:
            position = _load(checkpoint, learner, resuming)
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
        export_trained(model, whole_weights(model), recipe.model, reader.tokenizer, *places)
        run.finish(result)
    else:
        deque(whole_weights(model), maxlen=0)
    return result


def _load(checkpoint: Checkpoint, learner: Learner, resuming: bool) -> checkpoints.Position:
    state, kept = learner.state(), learner.objective.kept
    found = float(kept.get(FROZEN_SUM, 0))
    position = checkpoints.load(checkpoint.uri, state, optional=kept if resuming else state)
    require_same_base(
        found, float(kept.get(FROZEN_SUM, 0)), checkpoint, ", or choose another name to start afresh"
    )
    return position
