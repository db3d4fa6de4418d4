"""Asynchronous successive halving. It reads only the stored trials, so a resumed sweep forgets nothing."""

import itertools
from collections.abc import Sequence

from rayapp.recipe.sweep import Sweep
from rayapp.sweeps.folder import UNSCORED, Trial


def rung_steps(settings: Sweep, first: int, warmup: int, last: int) -> dict[int, int]:
    """Map steps to rungs, for a trial that trains from after step `first` to step `last`.

    Rungs double whatever the reduction. The first trials have no rivals, and close rungs stop them sooner.
    """
    shares = (settings.first_rung * 2**rung for rung in itertools.count())
    steps = (first + round(share * (last - first)) for share in shares)
    early = itertools.takewhile(lambda step: step < last, steps)
    return {step: rung for rung, step in enumerate(early) if step > max(first, warmup)}


def falls_behind(trial: Trial, rung: int, trials: Sequence[Trial], reduction: int) -> bool:
    """Whether it is outside the best 1 in `reduction` of those that have reached the rung so far."""
    scores = _scores(rung, trials)
    return sum(score < trial.rungs[rung] for score in scores) >= max(1, len(scores) // reduction)


def promotable(trials: Sequence[Trial]) -> list[Trial]:
    """The stopped trials that now lead their last rung, because all that beat them have failed."""
    stopped = [(trial, max(trial.rungs)) for trial in trials if trial.status == "stopped"]
    leading = {rung: min(_scores(rung, trials)) for rung in {rung for _, rung in stopped}}
    return [trial for trial, rung in stopped if trial.rungs[rung] == leading[rung]]


def _scores(rung: int, trials: Sequence[Trial]) -> list[float]:
    return [trial.rungs[rung] for trial in trials if rung in trial.rungs and trial.status not in UNSCORED]
