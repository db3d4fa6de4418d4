"""A ladder's fits as text and as charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rayapp.ladders.budget import Allocation
from rayapp.ladders.laws import Estimate, LossLaw, RateLaw
from rayapp.ladders.rungs import Rung
from rayapp.reporting.charts import COLOURS, _set_log_ticks, _svg
from rayapp.reporting.text import table


def rung_table(rungs: Sequence[Rung]) -> str:
    rows = [
        [
            *(f"{count:,}" for count in (one.width, one.parameters, one.tokens)),
            f"{one.flops:.2e}",
            f"{one.loss:.4f}",
            f"{one.learning_rate:.3g}" + (f" ({one.edge})" if one.edge else ""),
        ]
        for one in rungs
    ]
    return table(["width", "parameters", "tokens", "FLOPs", "loss", "best rate"], rows)


def describe_laws(loss_law: LossLaw, rate_law: RateLaw | None, backtest_error: float | None) -> str:
    lines = ["For N parameters and D tokens, with 95% intervals:"]
    for formula, law in ("loss = E + A / N^alpha + B / D^beta", loss_law), ("rate = c N^a D^b", rate_law):
        if law:
            lines += [f"  {formula}", *(f"    {key} = {_text(one)}" for key, one in law.coefficients.items())]
    if backtest_error is not None:
        lines.append(
            f"Fitted to the smaller rungs alone, the law is {backtest_error:+.1%} off on the largest."
        )
    return "\n".join(lines)


def describe_allocation(run: Allocation) -> str:
    return (
        f"For {run.flops:.3g} FLOPs: width {run.width:,}, {_text(run.parameters, ',.0f')} parameters, "
        f"{run.tokens:,} tokens.\n"
        f"Learning rate {_text(run.learning_rate, '.3g')}, predicted held-out loss {_text(run.loss)}."
    )


def _text(estimate: Estimate, style: str = ".4g") -> str:
    value, low, high = (format(one, style) for one in estimate)
    return value if low == high else f"{value} ({low} to {high})"


def draw_laws(rungs: Sequence[Rung], loss_law: LossLaw, rate_law: RateLaw | None, run: Allocation) -> str:
    """Loss and best rate over FLOPs and tokens, with a line and a 95% band for each size."""

    def draw(grid: Any) -> None:
        loss_axes, rate_axes = grid
        for number, width in enumerate(sorted({one.width for one in rungs})):
            own, colour = [one for one in rungs if one.width == width], COLOURS[number % len(COLOURS)]
            size, tokens = own[0].parameters, np.geomspace(own[0].tokens, 2 * own[-1].tokens, 24)
            label = f"{size:,} parameters"
            loss_axes.scatter([one.flops for one in own], [one.loss for one in own], 14, colour, label=label)
            flops = tokens * (own[0].flops / own[0].tokens)
            _band(loss_axes, flops, [loss_law.predict(size, one) for one in tokens], colour)
            for one in own:
                face = "none" if one.edge else colour
                rate_axes.scatter(one.tokens, one.learning_rate, 14, facecolors=face, edgecolors=colour)
            if rate_law:
                _band(rate_axes, tokens, [rate_law.predict(size, one) for one in tokens], colour)
        for axes, x, y in (loss_axes, run.flops, run.loss), (rate_axes, run.tokens, run.learning_rate):
            errors = [[y.value - y.low], [y.high - y.value]]
            axes.errorbar(x, y.value, errors, fmt="*", color="black", markersize=9, label="The budget's run")
        loss_axes.set(title="Held-out loss", xlabel="FLOPs", xscale="log")
        loss_axes.legend(frameon=False, fontsize=8)
        rate_axes.set(
            title="Best learning rate (hollow: at an edge)", xlabel="Tokens", xscale="log", yscale="log"
        )
        _set_log_ticks(rate_axes.yaxis, (1, 1.5, 2, 3, 5, 7))
        for axes in grid:  # The default labels are formulas, which the charts' style does not parse.
            axes.xaxis.set(major_formatter="{x:.0e}", minor_formatter="")

    return _svg(draw, columns=2, height=4.2)


def _band(axes: Any, x: np.ndarray, estimates: Sequence[Estimate], colour: str) -> None:
    values, lows, highs = np.array(estimates).T
    axes.plot(x, values, color=colour, linewidth=1.2)
    axes.fill_between(x, lows, highs, color=colour, alpha=0.15, linewidth=0)
