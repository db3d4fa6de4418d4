"""Run training on the cluster, with a smaller micro-batch after running out of memory, or an older checkpoint after damage."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace

from rayapp import storage
from rayapp.cluster import Fitter
from rayapp.cluster.fitter import WorkerFunction
from rayapp.data.order.example_batches import reader_of
from rayapp.data.order.streaming import order_of
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import Diverged, OutOfMemory, UserError
from rayapp.pipeline.locating import with_located_model
from rayapp.pipeline.rollback import roll_back
from rayapp.recipe import Recipe
from rayapp.runs import skips
from rayapp.runs.checkpoints import Checkpoint, DamagedCheckpoint
from rayapp.runs.events import Event, EventHandler, Fault, Started
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.lease import Claim
from rayapp.runs.metrics import inherit_metrics
from rayapp.runs.results import RunResult
from rayapp.runs.start import Start, parent_of
from rayapp.training.job import TrainingJob
from rayapp.training.main import train_on_worker


def create_job(recipe: Recipe, corpus: Corpus, start: Start, claim: Claim) -> TrainingJob:
    """Record the recipe and the shards in the run's folder, and return the job for the workers."""
    run, recipe = start.run, recipe.continuing(start.frozen.recipe) if start.frozen else recipe
    order, frozen = order_of(recipe, corpus), Frozen(recipe, corpus)
    if start.owner and start.branches:
        if start.taken != frozen.branch_step:
            raise UserError(
                f"train.init_from was step {frozen.branch_step:,} when the sweep began. Name that step."
            )
        if order.steps <= start.taken:
            key = "tokens" if recipe.train.tokens else "epochs" if recipe.train.epochs else "steps"
            raise UserError(
                f"train.{key} counts from step 1, so a branch needs more than {start.taken:,} steps. "
                "Raise it, or set train.cooldown."
            )
        inherit_metrics(start.owner, run, start.taken)
    reader = reader_of(recipe, corpus, run.tokens_folder)
    if start.owner != run:  # An earlier start may have had another recipe.
        storage.remove(run.path(skips.FILE))
    located = with_located_model(recipe, run)  # First, as it may go by the recipe that is stored.
    run.freeze(recipe, corpus)
    branch_point = start.checkpoint if start.branches else _branch_point_for_rollback(frozen, run)
    return TrainingJob(located, reader, run, claim, branch_point, frozen.branch_step)


def _branch_point_for_rollback(frozen: Frozen, run: RunFolder) -> Checkpoint | None:
    train = frozen.recipe.train
    if not (train.init_from and train.skip_spikes):
        return None
    return parent_of(train.init_from, run.storage_root).checkpoints().at(frozen.branch_step)


def fit(job: TrainingJob, cluster: Fitter, on_event: EventHandler, stop: threading.Event) -> RunResult | None:
    """Return None if `stop` was set before the end."""
    rows = 0

    def watch(event: Event) -> None:
        nonlocal rows
        if isinstance(event, Started):
            rows = event.micro_batch_size
        on_event(event)

    def recover(error: UserError) -> WorkerFunction[RunResult]:
        nonlocal job
        if isinstance(error, OutOfMemory):
            job = _with_smaller_micro_batch(job, rows if error.rows is None else error.rows, on_event)
        elif isinstance(error, DamagedCheckpoint):
            _fall_back(job, error, on_event)
        elif isinstance(error, Diverged):
            roll_back(job, error, on_event)
        else:
            raise error
        return functools.partial(train_on_worker, job)

    inputs = inputs_of(job.recipe, job.branch_point) + job.reader.files_in_place
    return cluster.fit(functools.partial(train_on_worker, job), watch, stop, inputs, recover)


def inputs_of(recipe: Recipe, branch_point: Checkpoint | None) -> list[str]:
    """List the stored models and checkpoints that every node must see."""
    # Its folder, since the checkpoint itself may be pruned later.
    parent = branch_point and branch_point.uri.rpartition("/")[0]
    return [
        uri
        for uri in (
            recipe.model.pretrained,
            recipe.model.initial_weights,
            parent,
            recipe.train.teacher,
            *recipe.train.reward_models,
        )
        if uri and storage.exists(uri)
    ]


def _with_smaller_micro_batch(job: TrainingJob, rows: int, note: Callable[[str], None]) -> TrainingJob:
    if rows < 2 or job.recipe.train.micro_batch_size != "auto":
        raise OutOfMemory(rows) from None
    note(
        Fault(
            f"Out of memory with micro-batches of {rows} rows. Going on from the last checkpoint with fewer."
        )
    )
    return replace(job, max_micro_batch=rows // 2)


def _fall_back(job: TrainingJob, error: DamagedCheckpoint, note: Callable[[str], None]) -> None:
    file = storage.join(error.uri, error.file)
    if job.branch_point and error.uri == job.branch_point.uri:
        raise UserError(
            f"train.init_from: {error.file} in {job.recipe.train.init_from} is damaged. Branch from another step."
        )
    if (newest := job.run.checkpoints().newest()) and newest.uri != error.uri:
        raise UserError(
            f"{file}, of the best step, is damaged. Restore it, or delete its folder for the next best."
        )
    earlier = job.run.checkpoints().set_aside(error.uri)
    if not earlier:
        raise error
    note(Fault(f"{file} is damaged. Going on from the checkpoint of step {earlier.step:,}."))
