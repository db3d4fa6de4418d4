"""What each training worker does, from its first read to the exported model."""

from dataclasses import dataclass

from rayapp.cluster import Worker
from rayapp.data.batches import BatchReader
from rayapp.data.corpus import Corpus
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe
from rayapp.runs.folder import Checkpoint, RunFolder

_TOKENS_PER_READ = 1 << 19
_MAX_STEPS_PER_READ = 128


@dataclass(frozen=True)
class Assignment:
    recipe: Recipe
    corpus: Corpus
    run: RunFolder
    checkpoint: Checkpoint | None
    branching: bool
    """The checkpoint is another run's, which may have had another optimizer."""


def work(assignment: Assignment, worker: Worker) -> int:
    """Returns the step that the run has reached."""
    recipe, checkpoint = assignment.recipe, assignment.checkpoint
    reader = BatchReader(recipe, assignment.corpus, assignment.run.tokens_folder, worker.rank, worker.workers)
    step_tokens = -(-recipe.train.batch_size // worker.workers) * recipe.data.sequence_length
    steps = range(checkpoint.step + 1 if checkpoint else 1, reader.order.steps + 1)
    batches = worker.stream(
        reader.read_steps, steps, min(_MAX_STEPS_PER_READ, -(-_TOKENS_PER_READ // step_tokens))
    )
    # Imported only now, so that the stream starts up meanwhile and the driver never pays for torch.
    with quick_imports():
        from rayapp.api.attempt import attempt
    return attempt(assignment, worker, reader, batches)
