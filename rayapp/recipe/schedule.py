"""The learning rate as a function of the step."""

import math

from rayapp.recipe.train import Train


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
