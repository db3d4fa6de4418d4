"""What a run decides from its own metrics, set up from its folder: which steps to skip, and which checkpoints to keep."""

from collections import deque
from typing import Any, NamedTuple

from rayapp.data.order.batches import WorkerBatch
from rayapp.recipe.schedule import Schedule
from rayapp.runs.best import Validations, validated_by
from rayapp.runs.metrics import saved_metrics
from rayapp.runs.skips import Skips
from rayapp.runs.spikes import WINDOW
from rayapp.runs.step_scores import StepScores
from rayapp.training.group import WorkerGroup
from rayapp.training.job import TrainingJob
from rayapp.training.skipping import SPIKES_BEFORE_CHECK, Skipper
from rayapp.training.worker import Worker


class Monitor(NamedTuple):
    schedule: Schedule
    skipper: Skipper
    validations: Validations
    step_scores: StepScores | None = None

    @classmethod
    def without_history(cls, schedule: Schedule, taken: int) -> "Monitor":
        return cls(schedule, Skipper(schedule.train, taken), Validations(schedule.train))

    @classmethod
    def of(cls, job: TrainingJob, worker: Worker, group: WorkerGroup, taken: int) -> "Monitor":
        schedule = job.reader.order.schedule
        train = validated_by(job.recipe)
        if not (train.skip_spikes or train.keep_best or train.early_stop):
            return cls(schedule, Skipper(train, taken), Validations(train), job.step_scores)

        def on_spike(skips: Skips, message: str) -> None:
            if group.rank == 0:
                job.claim.require_held()
                skips.write(job.run)
                worker.post(message)

        def batch_of(step: int) -> WorkerBatch | None:
            if step <= job.branch_step:
                return None
            return job.reader.read_steps(range(step, step + 1), worker.rank, worker.workers)[0]

        latest, skips, validations = group.broadcast(
            _history(job, taken) if group.rank == 0 else ([], None, None)
        )
        assert validations
        return cls(
            schedule, Skipper(train, taken, latest, skips, on_spike, batch_of), validations, job.step_scores
        )

    def must_save(self, step: int, validated: bool) -> bool:
        is_best = validated and self.validations.keeps_best and self.validations.best_step() == step
        to_score = self.step_scores and self.step_scores.is_due(step)
        return bool(is_best or to_score) or step == self.schedule.last_constant_step

    def pinned(self, saved: list[int]) -> set[int]:
        """The checkpoints to keep besides the newest. `saved` has the steps of all, newest first."""
        train = self.schedule.train
        kept = set(saved if train.keep_checkpoints == "all" else saved[: train.keep_checkpoints])
        if train.skip_spikes:  # The latest updates may yet turn out to have harmed the model.
            safe = saved[0] - SPIKES_BEFORE_CHECK - 1
            kept.update([step for step in saved if step > safe], [step for step in saved if step <= safe][:1])
        if self.validations.keeps_best:  # As of each checkpoint that the run might go back to.
            kept.update(filter(None, list(map(self.validations.best_step, kept))))
        if scores := self.step_scores:
            waiting = scores.waiting(
                saved
            )  # First, or one that is scored between the two would be in neither.
            kept.update(
                filter(None, (scores.best([one for one in saved if one <= step]) for step in set(kept)))
            )
            kept.update(waiting)
        if constant := self.schedule.last_constant_step:
            kept.update([step for step in saved if step <= constant][:1])
        return kept


def _history(job: TrainingJob, taken: int) -> tuple[list[dict[str, Any]], Skips | None, Validations | None]:
    order, train = job.reader.order, validated_by(job.recipe)
    latest: deque[dict[str, Any]] = deque(maxlen=4 * WINDOW)
    validated, branch = [], order.branch
    # Another blend has another loss, and a smaller batch a longer gradient.
    like_parent = order.keeps_blend and train.batch_size_at(branch.step + 1) * branch.step >= branch.rows
    for record in saved_metrics(job.run, taken):
        own = record["step"] > job.branch_step
        if own or like_parent:
            latest.append(record)
        if own and "validation_loss" in record:
            validated.append(record)
    skips = Skips.read(job.run) if train.skip_spikes else None
    return list(latest), skips, Validations(train, validated, job.run.checkpoints().steps())
