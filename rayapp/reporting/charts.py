"""Charts as SVG. The report's page adds the titles and legends of its own charts."""

import io
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from rayapp.reporting.history import Attempt, Curve
from rayapp.reporting.text import printable
from rayapp.sweeps.folder import Trial
from rayapp.sweeps.ranges import is_number
from rayapp.sweeps.results import as_text

_COLOUR_BLIND_SAFE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
COLOURS = (*_COLOUR_BLIND_SAFE, "#7b3294", "#8c564b", "#6b8e23", "#000000")
GREY = "#b4b8bd"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rayapp",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
}


class Line(NamedTuple):
    curve: Curve
    colour: str
    marks: Sequence[float] = ()
    """Where the run restarted."""


class Band(NamedTuple):
    name: str
    colour: int
    x: Sequence[float]
    y: Sequence[float]
    margin: Sequence[float] | None


class Panel(NamedTuple):
    title: str
    unit: str
    logarithmic: bool
    bands: Sequence[Band]


def panels(drawn: Sequence[Panel]) -> str:
    """A grid of titled charts, each with curves over the steps and their confidence intervals."""

    def draw(grid: Any) -> None:
        for axes, panel in itertools.zip_longest(np.ravel(grid), drawn):
            if panel is None:
                axes.set_axis_off()
                continue
            for band in panel.bands:
                colour, y = COLOURS[band.colour % len(COLOURS)], np.array(band.y)
                axes.plot(band.x, y, color=colour, linewidth=1.3, marker="o", markersize=2.5, label=band.name)
                if band.margin:
                    axes.fill_between(band.x, y - band.margin, y + band.margin, color=colour, alpha=0.2, lw=0)
            axes.set(title=panel.title, xlabel="Step", ylabel=panel.unit)
            if panel.logarithmic:
                axes.set_yscale("log")
                _set_log_ticks(axes.yaxis, (1, 1.5, 2, 3, 5, 7))
            axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.2), ncols=2)

    columns = min(2, len(drawn))
    return _svg(draw, -(-len(drawn) // columns), columns, height=4.2)


def lines(drawn: Sequence[Line], counts: bool = False) -> str:
    """Draw curves with the first on top. With `counts`, the y axis starts at 0."""

    def draw(axes: Any) -> None:
        dots = "o" if all(len(line.curve.x) < 30 for line in drawn) and not counts else ""
        for line in reversed(drawn):
            axes.plot(*line.curve, color=line.colour, linewidth=1.3, marker=dots, markersize=3)
            for mark in line.marks:
                axes.axvline(mark, color=line.colour, linewidth=0.8, linestyle=":")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if counts:
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        elif starts := [line.curve.y[0] for line in drawn if line.curve.y]:
            # One run that blew up would flatten all the others.
            lowest = min(min(line.curve.y) for line in drawn if line.curve.y)
            if axes.get_ylim()[1] > (ceiling := 2 * min(starts)) > lowest:
                axes.set_ylim(lowest - 0.05 * (ceiling - lowest), ceiling)

    return _svg(draw)


def workers(runs: Sequence[tuple[Sequence[Attempt], str]], one_clock: bool) -> str:
    """Draw each run's workers over time: stacked on one clock, or else each from its own first start."""
    timed = [run for run in runs if any(one.began < one.ended for one in run[0])]

    def draw(axes: Any) -> None:
        edges = np.unique([(one.began, one.ended) for attempts, _ in timed for one in attempts])
        starts = edges[:-1]
        below = np.zeros(len(starts))
        for attempts, colour in timed:
            own = sum(one.workers * ((one.began <= starts) & (starts < one.ended)) for one in attempts)
            if one_clock:
                minutes = (edges - edges[0]) / 60
                axes.stairs(below + own, minutes, baseline=below, fill=True, color=colour, linewidth=0)
                below = below + own
            else:
                first, last = np.searchsorted(edges, [attempts[0].began, attempts[-1].ended])
                minutes = (edges[first : last + 1] - edges[first]) / 60
                axes.stairs(np.asarray(own)[first:last], minutes, color=colour, linewidth=1.3)
        axes.set_xlabel("minutes")
        axes.set_ylim(0, 1.1 * max(1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    return _svg(draw)


def scores(trials: Sequence[Trial], key: str, logarithmic: bool, best: Trial | None) -> str:
    """Draw trials' scores against a swept key. Trials without a score are crosses along the top."""
    values = [trial.values[key] for trial in trials]
    labels = [] if all(map(is_number, values)) else sorted(set(map(as_text, values)))

    def draw(axes: Any) -> None:
        for trial, value in zip(trials, values, strict=True):
            x = labels.index(as_text(value)) if labels else value
            if trial.score is None:
                axes.plot(x, 0.97, "x", color=COLOURS[1], transform=axes.get_xaxis_transform())
            elif trial is best:
                axes.plot(x, trial.score, "*", color=COLOURS[0], markersize=13)
            else:
                face = COLOURS[0] if trial.status == "completed" else "white"
                axes.plot(x, trial.score, "o", color=COLOURS[0], markerfacecolor=face, markersize=5)
        axes.margins(y=0.12)
        if labels:
            axes.set_xticks(range(len(labels)), [f"{printable(label)!s:.24}" for label in labels])
            axes.set_xlim(-0.5, len(labels) - 0.5)
            axes.tick_params("x", labelrotation=30 * (sum(map(len, labels)) > 50))
        elif logarithmic and min(values) > 0:
            axes.set_xscale("log")
            _set_log_ticks(axes.xaxis, (1, 3) if max(values) / min(values) < 1001 else (1,))

    return _svg(draw)


def _set_log_ticks(axis: Any, in_each_decade: Sequence[float]) -> None:
    axis.set(major_locator=LogLocator(subs=in_each_decade), major_formatter="{x:g}", minor_formatter="")


def _svg(draw: Callable[[Any], None], rows: int = 1, columns: int = 1, height: float = 3.1) -> str:
    text = io.StringIO()
    # It warns of glyphs that its own font lacks, though the browser draws the text.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(5.4 * columns, height * rows), layout="constrained")
        draw(figure.subplots(rows, columns))
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
