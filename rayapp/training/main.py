"""The entry point of each training worker. Importing it does not import torch."""

import functools
from collections.abc import Iterator

from rayapp.data.order.batches import WorkerBatch
from rayapp.imports import quick_imports
from rayapp.runs.results import RunResult
from rayapp.training.job import TrainingJob
from rayapp.training.layout import ParallelLayout
from rayapp.training.worker import Worker

_TOKENS_PER_READ = 1 << 19
_MAX_STEPS_PER_READ = 128


def train_on_worker(job: TrainingJob, worker: Worker) -> RunResult | None:
    """Train from the newest complete checkpoint. Returns None if the workers were asked to stop before the end."""
    recipe, reader = job.recipe, job.reader
    newest = worker.broadcast(job.run.checkpoints().newest() if worker.rank == 0 else None)
    checkpoint = newest or job.branch_point
    reader.use_cache(checkpoint.step if checkpoint else 0, worker.workers)

    @functools.cache
    def stream(part: int, parts: int) -> Iterator[WorkerBatch]:
        step_tokens = -(-recipe.train.max_batch_size // parts) * recipe.data.sequence_length
        return worker.stream(
            functools.partial(reader.read_steps, rank=part, workers=parts),
            range(checkpoint.step + 1 if checkpoint else 1, reader.order.steps + 1),
            min(_MAX_STEPS_PER_READ, -(-_TOKENS_PER_READ // step_tokens)),
        )

    if recipe.cluster.parallelism != "auto":  # Otherwise this worker's rows are not known yet.
        layout = ParallelLayout.of(recipe.cluster, worker.workers, worker.workers_on_node)
        stream(worker.rank // layout.row_workers, layout.data)
    # Imported only now, so that the stream starts up meanwhile and the driver never pays for torch.
    with quick_imports():
        from rayapp.training.attempt import attempt
    return attempt(job, worker, checkpoint, stream)
