"""Warnings of the ways in which a ladder's fit may mislead."""

from collections.abc import Iterator, Sequence

import numpy as np

from rayapp.ladders.budget import Allocation
from rayapp.ladders.ladder import RATE, STEPS, Ladder
from rayapp.ladders.laws import EXPONENT_RANGE, LossLaw, RateLaw, supports_loss_law
from rayapp.ladders.rungs import Rung
from rayapp.sweeps.folder import RETRYABLE, Trial
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.results import HARMLESS_REPEATS

_TOLERATED_ERROR = 0.03
_FAR_IN_FLOPS = 20
_FAR_IN_ONE_AXIS = 8
_UNCERTAIN_FACTOR = 4


def backtest(rungs: Sequence[Rung]) -> float | None:
    """The relative error in the largest rung's loss, from a fit to those of under half its FLOPs, if they suffice."""
    largest = max(rungs, key=lambda rung: rung.flops)
    smaller = [rung for rung in rungs if rung.flops < largest.flops / 2]
    parameters, tokens = [one.parameters for one in smaller], [one.tokens for one in smaller]
    if not supports_loss_law(parameters, tokens):
        return None
    law = LossLaw.fit(parameters, tokens, [one.loss for one in smaller], resamples=0)
    return law.predict(largest.parameters, largest.tokens).value / largest.loss - 1


def trial_warnings(ladder: Ladder, trials: Sequence[Trial], rungs: Sequence[Rung]) -> Iterator[str]:
    if diverged := [one for one in trials if one.status == "diverged"]:
        lowest = min(one.values[RATE] for one in diverged)
        yield f"{len(diverged)} of {len(trials)} trials diverged, at rates from {lowest:g}, and are left out."
    if failed := [one for one in trials if one.status in RETRYABLE]:
        yield (
            f"{len(failed)} of {len(trials)} trials failed or ran out of memory, and are left out. "
            f"The same command retries them. {failed[0].name}: {failed[0].reason}"
        )
    if missing := len(ladder.widths) * len(ladder.lengths) - len(rungs):
        yield f"The fit lacks {missing} of the ladder's {missing + len(rungs)} rungs, which have no completed trial."
    for edge in ("lowest", "highest", "only"):
        if count := sum(rung.edge == edge for rung in rungs):
            yield (
                f"On {count} of {len(rungs)} rungs the best learning rate is the {edge} one tried, so their losses "
                "may be too high. Add to scaling.learning_rates: finished trials are kept."
            )
    if len(ladder.base.train.batch_sizes) > 1 or len(ladder.base.data.phase_starts) > 1:
        yield "The batch size or the blend changes during a run, and the fit mistakes that for an effect of length."


def fit_warnings(loss_law: LossLaw, rate_law: RateLaw | None, backtest_error: float | None) -> Iterator[str]:
    if (worst := np.abs(loss_law.residuals).max()) > _TOLERATED_ERROR:
        yield f"The law misses a rung by {np.expm1(worst):.1%}, so it describes these runs badly."
    if backtest_error is None:
        yield "The ladder is too small to test the fit on its largest rung. Add a width or a length."
    elif abs(backtest_error) > _TOLERATED_ERROR:
        yield f"The smaller rungs predict the largest one's loss {backtest_error:+.1%} off. Expect more beyond it."
    low, high = EXPONENT_RANGE
    for name, axis in ("alpha", "size"), ("beta", "tokens"):
        if not 1.05 * low < loss_law.coefficients[name].value < 0.95 * high:
            yield f"{name} is at the limit of its range: the loss does not fall with {axis} as a power law does."
    if not rate_law:
        yield "Too few rungs have a best rate between two worse ones to fit it. The recipe takes the largest rung's."


def allocation_warnings(run: Allocation, rungs: Sequence[Rung]) -> Iterator[str]:
    reaches = (
        ("FLOPs", run.flops / max(one.flops for one in rungs), _FAR_IN_FLOPS),
        ("parameters", run.parameters.value / max(one.parameters for one in rungs), _FAR_IN_ONE_AXIS),
        ("tokens", run.tokens / max(one.tokens for one in rungs), _FAR_IN_ONE_AXIS),
    )
    if far := [f"{factor:,.0f} times the {name}" for name, factor, limit in reaches if factor > limit]:
        yield f"The recipe has {' and '.join(far)} of any rung. The intervals assume that the law holds that far."
    if run.at_limit:
        yield "The best size is the smallest or largest that was considered, so the ladder does not locate it."
    for name, estimate in ("size", run.parameters), ("learning rate", run.learning_rate):
        if (factor := estimate.high / estimate.low) > _UNCERTAIN_FACTOR:
            yield f"The interval of the best {name} spans a factor of {factor:,.0f}. More rungs would narrow it."


def repeat_warnings(ladder: Ladder, planner: TrialPlanner, run: Allocation) -> Iterator[str]:
    """The law takes every token as new."""
    name, repeats = planner.most_repeated({STEPS: ladder.lengths[-1]})
    if repeats > 1:
        harm = "so the fit is unreliable" if repeats > HARMLESS_REPEATS else "which may bend the fit"
        yield f"The longest rung sees {name} {repeats:,.2f} times. The law takes every token as new, {harm}."
    name, repeats = planner.most_repeated({STEPS: run.steps})
    if repeats > 1:
        yield f"The recipe sees {name} {repeats:,.2f} times, so its loss may be above the prediction. Add data."
