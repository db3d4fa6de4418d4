"""What the driver hands to each training worker."""

from collections.abc import Callable
from dataclasses import dataclass

from rayapp.data.order.batches import BatchReader
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Claim
from rayapp.runs.step_scores import StepScores


@dataclass(frozen=True)
class TrainingJob:
    recipe: Recipe
    reader: BatchReader
    run: RunFolder
    claim: Claim
    branch_point: Checkpoint | None
    """Another run's checkpoint, to begin from while this one has none."""
    branch_step: int = 0
    """How many of its steps that run took."""
    also_validate: tuple[int, ...] = ()
    """Steps to validate at, besides those that the recipe names."""
    abandoned: Callable[[], bool] | None = None
    """Called at a stop. True if the run will never be resumed, and so needs no checkpoint."""
    step_scores: StepScores | None = None
    """Set if the driver scores checkpoints as they are saved."""
    max_micro_batch: int | None = None
    """A limit on the micro-batch size, set after running out of memory."""
