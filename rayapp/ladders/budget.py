"""The width and length that give the lowest predicted loss for a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rayapp.errors import UserError
from rayapp.ladders.ladder import Ladder, steps_for, tokens_after
from rayapp.ladders.laws import Estimate, LossLaw, RateLaw
from rayapp.ladders.rungs import Rung
from rayapp.recipe.scaling import Scaling
from rayapp.training.cards import CARDS, card_named

DEFAULT_BUDGET_FACTOR = 4
MAX_BUDGET_FACTOR = 1000
_WIDTH_STEP = 1.08


@dataclass(frozen=True)
class Allocation:
    """The run that a budget is best spent on."""

    width: int
    steps: int
    parameters: Estimate
    """The interval is that of the best size, over the resampled fits."""
    tokens: int
    flops: float
    loss: Estimate
    learning_rate: Estimate
    at_limit: bool
    """Whether it is the narrowest or the widest model that was considered."""


def budget_flops(scaling: Scaling) -> float | None:
    if not scaling.gpu_hours:
        return scaling.flops
    if not ((card := card_named(scaling.gpu or "")) and card.peak_flops):
        known = ", ".join(one.name for one in CARDS if one.peak_flops)
        raise UserError(
            f"scaling.gpu: the speed of {scaling.gpu!r} is unknown. Give scaling.flops, or one of {known}."
        )
    return scaling.gpu_hours * 3600 * card.peak_flops * scaling.share_of_peak


def allocate(
    ladder: Ladder,
    rungs: Sequence[Rung],
    loss_law: LossLaw,
    rate_law: RateLaw | None,
    size_of: Callable[[int], tuple[int, float]],
) -> Allocation:
    """`size_of` gives a width's parameters and FLOPs per token. For small models those are far from 6 N."""
    largest = max(rungs, key=lambda rung: rung.flops)
    flops = budget_flops(ladder.scaling) or DEFAULT_BUDGET_FACTOR * largest.flops
    if flops > MAX_BUDGET_FACTOR * largest.flops:
        raise UserError(
            f"The budget of {flops:.3g} FLOPs is {flops / largest.flops:,.0f} times the largest rung, and a fit says "
            f"little beyond {MAX_BUDGET_FACTOR:,} times. Lower it, or add to scaling.widths and scaling.tokens: "
            "finished trials are kept."
        )
    runs, wanted = [], float(ladder.widths[0])
    sizes: dict[int, tuple[int, float]] = {}
    while wanted <= 16 * ladder.widths[-1]:
        width, wanted = ladder.shapes.nearest_width(wanted), wanted * _WIDTH_STEP
        if width in sizes:
            continue
        parameters, per_token = sizes[width] = size_of(width)
        steps = steps_for(ladder.base, int(flops / per_token) + 1) - 1
        if steps < ladder.lengths[0]:  # The law knows nothing of shorter runs.
            break
        runs.append((width, steps, parameters, tokens_after(ladder.base, steps)))
    if not runs:
        raise UserError(f"The budget of {flops:.3g} FLOPs is less than the smallest rung takes. Raise it.")
    all_parameters, all_tokens = np.array(runs, float).T[2:]
    best = loss_law.losses(all_parameters, all_tokens).argmin(axis=1)
    width, steps, parameters, tokens = runs[best[0]]
    rate = rate_law.predict(parameters, tokens) if rate_law else Estimate(*[largest.learning_rate] * 3)
    return Allocation(
        width,
        steps,
        Estimate.of(parameters, all_parameters[best]),
        tokens,
        tokens * sizes[width][1],
        loss_law.predict(parameters, tokens),
        rate,
        at_limit=int(best[0]) in (0, len(runs) - 1),
    )
