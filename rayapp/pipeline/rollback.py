"""After divergence under `train.skip_spikes`: go back to a checkpoint, and skip the steps around the fault."""

from collections.abc import Callable

from rayapp import storage
from rayapp.errors import Diverged
from rayapp.runs.checkpoints import MARKER
from rayapp.runs.events import Fault
from rayapp.runs.segments import Segments
from rayapp.runs.skips import Rollback, Skips
from rayapp.training.job import TrainingJob

# The first rollback skips this many updates before the fault, and each later one at the same place four times as many.
_FIRST_UPDATES = 4


def roll_back(job: TrainingJob, error: Diverged, note: Callable[[str], None]) -> None:
    """Leave the run's folder so that the next attempt does that. Raise if it cannot or may not."""
    settings, checkpoints = job.recipe.train.skip_spikes, job.run.checkpoints()
    if not (settings and error.steps):
        raise error
    skips, saved, (suspect, last) = (
        Skips.read(job.run),
        checkpoints.steps(),
        (error.steps[0], error.steps[-1]),
    )

    def giving_up(reason: str) -> Diverged:
        return Diverged(error.finding, reason, error.steps)

    if len(skips.rollbacks) >= settings.max_rollbacks:
        raise giving_up(
            f"The run has gone back {len(skips.rollbacks)} times (train.skip_spikes.max_rollbacks)."
        )
    updates = _FIRST_UPDATES
    for earlier in reversed(skips.rollbacks):
        if earlier.last + updates < suspect:
            break
        updates *= 4
    # The start serves too, unless checkpoints have been pruned since.
    young = Segments(job.run).count_after(job.branch_step) <= len(saved)
    if job.branch_step:  # A parent that trains on deletes its old checkpoints.
        young &= bool(job.branch_point and storage.exists(storage.join(job.branch_point.uri, MARKER)))
    if not (usable := [step for step in [job.branch_step] * young + saved if step < suspect]):
        raise giving_up("There is no checkpoint from before that to go back to.")
    target = max((step for step in usable if step <= suspect - updates), default=usable[0])
    rollback = Rollback(target, max(target, suspect - updates) + 1, last)
    if 2 * (last - rollback.first + 1) > job.reader.order.steps - job.branch_step:
        raise giving_up("Going back would skip over half of the run.")

    job.claim.require_held()
    checkpoints.remove_all(but=lambda step: step <= target)  # First: they would be resumed without the skips.
    Skips([step for step in skips.spikes if step < rollback.first], [*skips.rollbacks, rollback]).write(
        job.run
    )
    where = f"the checkpoint of step {target:,}" if target else "the start"
    note(Fault(f"{error.finding}. Going back to {where}, and skipping steps {rollback.first:,} to {last:,}."))
