"""What a run decides from its own metrics, set up from its folder: which steps to skip, and which checkpoints to keep."""

from collections import deque
from typing import Any, NamedTuple

from rayapp.data.order.batches import WorkerBatch
from rayapp.recipe.schedule import Schedule
from rayapp.runs.best import Validations
from rayapp.runs.metrics import saved_metrics
from rayapp.runs.skips import Skips
from rayapp.runs.spikes import WINDOW
from rayapp.training.group import WorkerGroup
from rayapp.training.job import TrainingJob
from rayapp.training.skipping import SPIKES_BEFORE_CHECK, Skipper
from rayapp.training.worker import Worker


class Monitor(NamedTuple):
    schedule: Schedule
    skipper: Skipper
    validations: Validations

    @classmethod
    def without_history(cls, schedule: Schedule, taken: int) -> "Monitor":
        return cls(schedule, Skipper(schedule.train, taken), Validations(schedule.train))

    @classmethod
    def of(cls, job: TrainingJob, worker: Worker, group: WorkerGroup, taken: int) -> "Monitor":
        train, schedule = job.recipe.train, job.reader.order.schedule
        if not (train.skip_spikes or train.keep_best or train.early_stop):
            return cls.without_history(schedule, taken)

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
        return cls(schedule, Skipper(train, taken, latest, skips, on_spike, batch_of), validations)

    def must_save(self, step: int, validated: bool) -> bool:
        is_best = validated and self.schedule.train.keep_best and self.validations.best_step() == step
        return bool(is_best) or step == self.schedule.last_constant_step

    def pinned(self, saved: list[int]) -> set[int]:
        """The checkpoints to keep besides the newest. `saved` has the steps of all, newest first."""
        train = self.schedule.train
        kept = set(saved if train.keep_checkpoints == "all" else saved[: train.keep_checkpoints])
        if train.skip_spikes:  # The latest updates may yet turn out to have harmed the model.
            safe = saved[0] - SPIKES_BEFORE_CHECK - 1
            kept.update([step for step in saved if step > safe], [step for step in saved if step <= safe][:1])
        if train.keep_best:  # As of each checkpoint that the run might go back to.
            kept.update(filter(None, list(map(self.validations.best_step, kept))))
        if constant := self.schedule.last_constant_step:
            kept.update([step for step in saved if step <= constant][:1])
        return kept


def _history(job: TrainingJob, taken: int) -> tuple[list[dict[str, Any]], Skips | None, Validations | None]:
    order, train = job.reader.order, job.recipe.train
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
