"""The learning rate and the batch size as functions of the step."""

import bisect
import math
from typing import NamedTuple

from rayapp.recipe.train import Train

UNUSED_IN_COOLDOWN = (
    "steps",
    "epochs",
    "tokens",
    "learning_rate",
    "schedule",
    "warmup_steps",
    "decay_fraction",
)


def warmup_steps(train: Train, steps: int) -> int:
    return min(100, steps // 10) if train.warmup_steps is None else train.warmup_steps


def steps_before_decay(train: Train, steps: int) -> int:
    constant = steps - round(train.decay_fraction * steps) if train.schedule == "constant_then_decay" else 0
    return max(warmup_steps(train, steps), constant)


def learning_rate(train: Train, step: int, steps: int) -> float:
    """The rate of a step, counted from 1, in a run of `steps`. The last step has the final rate."""
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return train.learning_rate * step / warmup
    decay_start = steps_before_decay(train, steps)
    if step <= decay_start:
        return train.learning_rate
    progress = (step - decay_start) / (steps - decay_start)
    decayed = (1 - math.cos(math.pi * progress)) / 2 if train.schedule == "cosine" else progress
    return train.learning_rate * (1 - (1 - train.final_learning_rate_fraction) * decayed)


class Schedule(NamedTuple):
    """A run's settings, with its length worked out."""

    train: Train
    steps: int
    branch_rate: float = 0.0
    """The parent's learning rate at the step that the run branches from."""

    def learning_rate(self, step: int) -> float:
        if not (cooldown := self.train.cooldown):
            return learning_rate(self.train, step, self.steps)
        progress = max(0, step - (self.steps - cooldown)) / cooldown
        return self.branch_rate * (1 - (1 - self.train.final_learning_rate_fraction) * progress)

    @property
    def last_constant_step(self) -> int | None:
        """The last step before the decay of `constant_then_decay`, from which a run can be extended."""
        if self.train.schedule == "constant_then_decay" and not self.train.cooldown:
            return steps_before_decay(self.train, self.steps)
        return None


class BatchSchedule:
    """Numbers the rows of a run, step after step. A branch begins after `steps` steps, which took `rows` rows."""

    def __init__(self, train: Train, steps: int = 0, rows: int = 0) -> None:
        self._steps, self._rows, self._sizes = [steps], [rows], [train.batch_size_at(steps + 1)]
        for start, size in sorted(train.batch_sizes.items()):
            if start > steps and size != self._sizes[-1]:
                self._rows.append(self.rows_after(start))
                self._steps.append(start)
                self._sizes.append(size)

    def rows_after(self, steps: int) -> int:
        phase = max(0, bisect.bisect_right(self._steps, steps) - 1)
        return self._rows[phase] + (steps - self._steps[phase]) * self._sizes[phase]

    def rows_of(self, step: int) -> range:
        if step <= self._steps[0]:
            raise IndexError(f"Step {step} was taken by the run that this one branches from.")
        return range(self.rows_after(step - 1), self.rows_after(step))

    def steps_for(self, rows: int) -> int:
        """The fewest steps that take this many rows."""
        phase = max(0, bisect.bisect_right(self._rows, rows) - 1)
        return self._steps[phase] - (self._rows[phase] - rows) // self._sizes[phase]

    def sizes_until(self, steps: int) -> dict[int, int]:
        return {start: size for start, size in zip(self._steps, self._sizes, strict=True) if start < steps}
