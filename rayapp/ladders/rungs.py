"""Reduce the trials of each size and length to one point: the best loss, and the rate that gives it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rayapp.ladders.ladder import RATE, STEPS, Ladder
from rayapp.sweeps.folder import Trial

Edge = Literal["lowest", "highest", "only"]
UNSTABLE = ("diverged", "skipped")
"""A rung is skipped after a shorter one with its rate has diverged."""


@dataclass(frozen=True)
class Rung:
    width: int
    steps: int
    parameters: int
    tokens: int
    flops: int
    loss: float
    """The lowest held-out loss among its rates."""
    learning_rate: float
    """The best rate, interpolated between those that were tried."""
    edge: Edge | None
    """Set if the best rate has no worse one on both sides."""


def rungs_of(ladder: Ladder, trials: Sequence[Trial]) -> list[Rung]:
    """Those of the ladder's widths and lengths that have a completed trial, smallest first."""
    cells = defaultdict(list)
    for trial in sorted(trials, key=lambda one: one.values[RATE]):
        if trial.status in ("completed", *UNSTABLE):
            cells[trial.values[ladder.width_key], trial.values[STEPS]].append(trial)
    rungs = []
    for (width, steps), tried in sorted(cells.items()):
        counted = next((one for one in tried if one.status == "completed" and one.flops), None)
        if counted and width in ladder.widths and steps in ladder.lengths:
            assert counted.parameters and counted.tokens and counted.flops
            losses = [math.inf if one.score is None else one.score for one in tried]
            rate, edge = best_rate([one.values[RATE] for one in tried], losses)
            size = counted.parameters, counted.tokens, counted.flops
            rungs.append(Rung(width, steps, *size, min(losses), rate, edge))
    return rungs


def best_rate(rates: Sequence[float], losses: Sequence[float]) -> tuple[float, Edge | None]:
    """The vertex of the parabola, in the rate's logarithm, through the best of rising rates and its neighbours."""
    best = int(np.argmin(losses))
    if best in (0, len(rates) - 1):
        return rates[best], "only" if len(rates) == 1 else "highest" if best else "lowest"
    around = slice(best - 1, best + 2)
    if not np.isfinite(losses[around]).all():
        return rates[best], None
    curvature, slope, _ = np.polyfit(np.log(rates[around]), losses[around], 2)
    return math.exp(-slope / (2 * curvature)), None
