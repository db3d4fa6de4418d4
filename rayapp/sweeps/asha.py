"""Asynchronous successive halving, decided from the ledger alone, so that a resumed sweep forgets nothing."""

import itertools
from collections.abc import Sequence

from rayapp.recipe.sweep import Sweep
from rayapp.sweeps.ledger import BROKEN, Trial


def rung_steps(settings: Sweep, first: int, warmup: int, last: int) -> dict[int, int]:
    """Step to rung, for a trial that trains from after step `first` to step `last`.

    Rungs double whatever the reduction: early trials pass for want of rivals, and are overtaken sooner so.
    """
    shares = (settings.first_rung * 2**rung for rung in itertools.count())
    steps = (
        first + round(share * (last - first)) for share in itertools.takewhile(lambda one: one < 1, shares)
    )
    return {step: rung for rung, step in enumerate(steps) if max(first, warmup) < step < last}


def falls_behind(trial: Trial, rung: int, trials: Sequence[Trial], reduction: int) -> bool:
    """Whether it is outside the best 1 in `reduction` of those that have reached the rung so far."""
    scores = _scores(rung, trials)
    return sum(score < trial.rungs[rung] for score in scores) >= max(1, len(scores) // reduction)


def stopped_in_vain(trials: Sequence[Trial]) -> list[Trial]:
    """Those that lead their last rung, now that all who beat them have broken down."""
    stopped = [(trial, max(trial.rungs)) for trial in trials if trial.status == "stopped"]
    leading = {rung: min(_scores(rung, trials)) for rung in {rung for _, rung in stopped}}
    return [trial for trial, rung in stopped if trial.rungs[rung] == leading[rung]]


def _scores(rung: int, trials: Sequence[Trial]) -> list[float]:
    return [trial.rungs[rung] for trial in trials if rung in trial.rungs and trial.status not in BROKEN]
