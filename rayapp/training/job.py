"""What the driver hands to each training worker, and the worker's entry point."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from rayapp.data.order.batches import BatchReader
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunFolder, RunResult
from rayapp.runs.lease import Claim
from rayapp.training.worker import Worker

_TOKENS_PER_READ = 1 << 19
_MAX_STEPS_PER_READ = 128


@dataclass(frozen=True)
class TrainingJob:
    recipe: Recipe
    reader: BatchReader
    run: RunFolder
    claim: Claim
    branch_point: Checkpoint | None
    """Another run's checkpoint, to begin from while this one has none."""
    also_validate: tuple[int, ...] = ()
    """Steps to validate at, besides those that the recipe names."""
    abandoned: Callable[[], bool] | None = None
    """Called at a stop. True if the run will never be resumed, and so needs no checkpoint."""
    max_micro_batch: int | None = None
    """A limit on the micro-batch size, set after running out of memory."""


def work(job: TrainingJob, worker: Worker) -> RunResult | None:
    """Train from the newest complete checkpoint. Returns None if the workers were asked to stop before the end."""
    recipe, reader = job.recipe, job.reader
    newest = worker.broadcast(job.run.checkpoints().newest() if worker.rank == 0 else None)
    checkpoint = newest or job.branch_point
    step_tokens = -(-recipe.train.batch_size // worker.workers) * recipe.data.sequence_length
    batches = worker.stream(
        functools.partial(reader.read_steps, rank=worker.rank, workers=worker.workers),
        range(checkpoint.step + 1 if checkpoint else 1, reader.order.steps + 1),
        min(_MAX_STEPS_PER_READ, -(-_TOKENS_PER_READ // step_tokens)),
    )
    # Imported only now, so that the stream starts up meanwhile and the driver never pays for torch.
    with quick_imports():
        from rayapp.training.attempt import attempt
    return attempt(job, worker, checkpoint, batches)
