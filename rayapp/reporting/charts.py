"""Charts as SVG. The report's page adds the titles and legends of its own charts."""

import io
import itertools
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from rayapp.data.shards.curation import Histogram
from rayapp.reporting.history import Attempt
from rayapp.reporting.text import printable
from rayapp.sweeps.folder import Trial
from rayapp.sweeps.ranges import is_number
from rayapp.sweeps.results import as_text

_COLOUR_BLIND_SAFE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
COLOURS = (*_COLOUR_BLIND_SAFE, "#7b3294", "#8c564b", "#6b8e23", "#000000")
_GREY = "#b4b8bd"
_DASHES = (0, (3.5, 1.5))
_MARGINS = {"left": 0.115, "right": 0.975, "bottom": 0.135, "top": 0.97}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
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


Scale = Literal["loss", "log", "count", "rate", "plain"]


class Style(NamedTuple):
    """How a run is drawn. Its shapes have the class `run-NUMBER`, by which the page highlights it."""

    number: int

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)] if self.number < 2 * len(COLOURS) else _GREY

    @property
    def dashed(self) -> bool:
        return self.number // len(COLOURS) == 1

    @property
    def keywords(self) -> dict[str, Any]:
        return {"color": self.colour, "gid": f"run-{self.number}"}

    @property
    def stroke(self) -> dict[str, Any]:
        return self.keywords | {"linestyle": _DASHES if self.dashed else "-"}


class Line(NamedTuple):
    style: Style
    x: np.ndarray
    y: np.ndarray
    restarts: np.ndarray
    skipped: np.ndarray
    best: tuple[float, float] | None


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


def lines(drawn: Sequence[Line], unit: str, scale: Scale, salt: str) -> str:
    """Draw curves with the first on top. Charts that a page hides separately each need a `salt` of their own."""

    def draw(axes: Any) -> None:
        few = len(drawn) <= 5
        dots = "o" if scale != "count" and all(len(line.x) < (30 if few else 2) for line in drawn) else ""
        along_x = axes.get_xaxis_transform()
        for line in reversed(drawn):
            own, stroke = line.style.keywords, line.style.stroke
            axes.plot(line.x, line.y, linewidth=1.3 if few else 1, marker=dots, markersize=3, **stroke)
            if len(line.restarts):
                axes.vlines(line.restarts, 0, 1, transform=along_x, linewidth=0.8, linestyle=":", **own)
            if len(line.skipped):
                axes.plot(line.skipped, [0.03] * len(line.skipped), "x", ms=5, transform=along_x, **own)
            if line.best:
                axes.plot(*line.best, "*", markersize=11 if few else 8, zorder=3, **own)
        axes.set_xlabel(unit)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if axes.get_xlim()[1] >= 10_000:
            axes.xaxis.set_major_formatter(_short_count)
        _scale_y(axes, drawn, scale)

    return _svg(draw, salt=salt, margins=_MARGINS)


def _scale_y(axes: Any, drawn: Sequence[Line], scale: Scale) -> None:
    lowest, highest = min(line.y.min() for line in drawn), max(line.y.max() for line in drawn)
    if scale == "count":
        axes.set_ylim(0, 1.05 * highest or 1)
        axes.yaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=_short_count)
    elif scale == "rate":
        peaks = [line.y.max() for line in drawn]
        if highest > 20 * min(peaks):
            _use_log_scale(axes, min(peaks) / 20, highest)
        else:
            axes.set_ylim(0, 1.05 * highest)
            axes.yaxis.set_major_formatter("{x:g}")
    elif scale == "log" and highest > 10 * lowest > 0:
        _use_log_scale(axes, lowest, highest)
    elif scale == "loss" and lowest > 0:
        # One run that blew up would flatten all the others.
        levels = [max(line.y[0], np.median(line.y)) for line in drawn]
        ceiling = 2 * max(level for level in levels if level <= 10 * statistics.median_low(levels))
        if highest > ceiling:
            axes.set_ylim(lowest - 0.05 * (ceiling - lowest), ceiling)
            for line in drawn:
                above = line.x[line.y > ceiling]
                axes.plot(above, [ceiling] * len(above), "^", ms=4, clip_on=False, **line.style.keywords)


def _use_log_scale(axes: Any, lowest: float, highest: float) -> None:
    axes.set(yscale="log", ylim=(lowest / 1.3, highest * 1.3))
    axes.minorticks_off()
    _set_log_ticks(axes.yaxis, (1, 3) if highest < 1000 * lowest else (1,))


def _short_count(count: float, _position: int) -> str:
    """As people write counts of tokens: 20B, and not 20G."""
    return EngFormatter(sep="")(count).replace("G", "B")


def workers(runs: Sequence[tuple[Sequence[Attempt], Style]], one_clock: bool) -> str:
    """Draw each run's workers over time: stacked on one clock, or else each from its own first start."""
    timed = [run for run in runs if any(one.began < one.ended for one in run[0])]

    def draw(axes: Any) -> None:
        edges = np.unique([(one.began, one.ended) for attempts, _ in timed for one in attempts])
        starts = edges[:-1]
        below = np.zeros(len(starts))
        for attempts, style in timed:
            own = sum(one.workers * ((one.began <= starts) & (starts < one.ended)) for one in attempts)
            if one_clock:
                minutes = (edges - edges[0]) / 60
                axes.stairs(below + own, minutes, baseline=below, fill=True, linewidth=0, **style.keywords)
                below = below + own
            else:
                first, last = np.searchsorted(edges, [attempts[0].began, attempts[-1].ended])
                minutes = (edges[first : last + 1] - edges[first]) / 60
                axes.stairs(np.asarray(own)[first:last], minutes, linewidth=1.3, **style.stroke)
        axes.set_xlabel("minutes")
        axes.set_ylim(0, 1.1 * max(1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    return _svg(draw, margins=_MARGINS)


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


def histogram(drawn: Histogram) -> str:
    """Draw a signal's distribution, with its thresholds as lines, or with the values that are dropped in red."""

    def draw(axes: Any) -> None:
        if drawn.labels:
            places = range(len(drawn.labels))
            axes.bar(places, drawn.counts, color=[COLOURS[0 if kept else 1] for kept in drawn.kept])
            axes.set_xticks(places, [f"{printable(label)!s:.16}" for label in drawn.labels])
            axes.tick_params("x", labelrotation=20 * (sum(map(len, drawn.labels)) > 50))
        else:
            axes.stairs(drawn.counts, drawn.edges, fill=True, color=COLOURS[0])
            widths = np.diff(drawn.edges)
            if widths[-1] > 2 * widths[0]:
                axes.set_xscale("log")
                _set_log_ticks(axes.xaxis, (1,))
        for threshold in drawn.thresholds:
            axes.axvline(threshold, color=COLOURS[1], linestyle=_DASHES)
        # What a rule drops is often too rare to show on a linear scale.
        axes.set(yscale="log", ylim=(0.7, 2 * max(1, *drawn.counts)))
        axes.yaxis.set(major_formatter=_short_count, minor_locator=NullLocator())

    return _svg(draw, height=2.2, margins=_MARGINS | {"bottom": 0.2})


def _set_log_ticks(axis: Any, in_each_decade: Sequence[float]) -> None:
    axis.set(major_locator=LogLocator(subs=in_each_decade), major_formatter="{x:g}", minor_formatter="")


def _svg(
    draw: Callable[[Any], None],
    rows: int = 1,
    columns: int = 1,
    height: float = 3.1,
    salt: str = "rayapp",
    margins: dict[str, float] | None = None,
) -> str:
    """Fixed `margins` line charts up, and spare the layout's second pass."""
    text = io.StringIO()
    # It warns of glyphs that its own font lacks, though the browser draws the text.
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": salt}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(5.4 * columns, height * rows), layout=None if margins else "constrained")
        draw(figure.subplots(rows, columns, gridspec_kw=margins))
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue()[text.getvalue().index("<svg") :].replace('<g id="run-', '<g class="run run-')
    # Six decimals of a point would make up half of the page.
    return re.sub(r'<path d="[^"]*', lambda path: re.sub(r"(\.\d\d)\d+", r"\1", path[0]), svg)
