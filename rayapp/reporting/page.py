"""The report: one self-contained HTML page, which loads no script, font or image."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from rayapp import storage
from rayapp.data.shards.curation import Curation, Histogram
from rayapp.recipe.sweep import Range
from rayapp.reporting import charts
from rayapp.reporting.curation import HEADER, curation_notes, rule_rows
from rayapp.reporting.differences import compare, recipe_keys
from rayapp.reporting.history import OBJECTIVE_METRICS, TASKS, History
from rayapp.reporting.samples import read_source_samples
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import printable
from rayapp.sweeps import results
from rayapp.sweeps.folder import UNFINISHED, SweepFolder, Trial
from rayapp.sweeps.ranges import is_number
from rayapp.sweeps.space import ranking_task

_SOURCES_DRAWN = 24
_RUNS_SIDE_BY_SIDE = 4
_SKIPS_SHOWN = 100
_CURATED_DRAWN = 6
_TASK_METRICS_DRAWN = 18

RunScores = dict[str, list[Any]]
"""By evaluation, the `Scores` of the model and of its int8 copy."""


class _Chart(NamedTuple):
    title: str
    metric: str
    scale: charts.Scale


def render_page(
    runs: list[History],
    scores: Sequence[RunScores],
    sweeps: Mapping[SweepFolder, list[History]],
    warnings: Sequence[str],
) -> str:
    """`scores` has an entry for each run. A sweep comes with the trials to draw, best first."""
    sections = [_sweep_section(*sweep, number) for number, sweep in enumerate(sweeps.items(), 1)]
    sections += [_runs_section(runs, scores)] if runs else []
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown)
    environment.filters |= {"text": results.as_text, "ranges": _ranges}
    return environment.from_string(template).render(sections=sections, warnings=warnings)


def _ranges(steps: Sequence[int]) -> str:
    """Steps in rising order, as in `54, 60 to 65`."""
    groups = itertools.groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0])
    spans = [[step for _, step in group] for _, group in groups]
    texts = [f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return ", ".join(texts[:_SKIPS_SHOWN]) + " and more" * (len(texts) > _SKIPS_SHOWN)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _sweep_section(sweep: SweepFolder, histories: list[History], number: int) -> dict[str, Any]:
    recipe, trials = sweep.frozen().recipe, results.ranked(sweep.trials())
    assert recipe.sweep
    parameters, best = recipe.sweep.parameters, results.best_of(trials)
    is_ladder = storage.exists(sweep.ladder_file)  # Its best trial is always its largest.
    tried = [one for one in trials if one.status != "skipped" and (one.score or one.status not in UNFINISHED)]
    return _curves_and_samples(histories, histories[:1], number, one_clock=True) | {
        "title": f"Sweep {sweep.folder.name}",
        "settings": recipe.sweep,
        "task": ranking_task(recipe),
        "compares": not recipe.train.spec.predicts_tokens,
        "trials": trials,
        "best": best,
        "best_values": best and results.describe(best.values),
        "steps": sum(trial.steps for trial in trials),
        "warnings": [] if is_ladder else list(results.search_warnings(parameters, trials)),
        "score_charts": {
            f"Score against {key}": charts.scores(tried, key, _is_logarithmic(span, key, tried), best)
            for key, span in parameters.items()
            if tried
        },
        "shared": {key: value for key, value in recipe_keys(recipe).items() if key not in parameters},
    }


def _is_logarithmic(span: Range, key: str, trials: Sequence[Trial]) -> bool:
    values = [trial.values[key] for trial in trials]
    spread = span.listed and all(map(is_number, values)) and max(values) >= 20 * min(values)
    return bool(span.loguniform or spread)


def _runs_section(runs: list[History], scores: Sequence[RunScores]) -> dict[str, Any]:
    differing, shared = compare(runs)
    few, labels = len(runs) <= _RUNS_SIDE_BY_SIDE, ", ".join(run.label for run in runs)
    return _curves_and_samples(runs, runs, 0, one_clock=False) | {
        "title": f"Run{'s' * (len(runs) > 1)} {labels}" if few else f"{len(runs)} runs",
        "evaluations": [
            (history.label, name, *score_rows(models))
            for history, own in zip(runs, scores, strict=True)
            for name, models in own.items()
        ],
        "differing": differing,
        "usual": None if few else _usual_values(differing),
        "shared": shared,
    }


def _usual_values(differing: dict[str, list[Any]]) -> dict[str, Any]:
    """The value of each key in which more than half of the runs agree."""
    commonest = {key: max(values, key=values.count) for key, values in differing.items()}
    return {key: one for key, one in commonest.items() if 2 * differing[key].count(one) > len(differing[key])}


def _curves_and_samples(
    histories: list[History], sampled: Sequence[History], number: int, one_clock: bool
) -> dict[str, Any]:
    units = ["step", "tokens"] if any(one.steps and one.tokens for one in histories) else ["step"]

    def drawn(wanted: Iterator[_Chart]) -> dict[str, dict[str, str]]:
        """By title and unit, the SVG of each chart whose metric some run has."""
        return {
            chart.title: {
                unit: charts.lines(list(_lines(histories, chart, unit)), unit, chart.scale, f"{number}{unit}")
                for unit in units
            }
            for chart in wanted
            if any(chart.metric in one.metrics for one in histories)
        }

    sources = list(dict.fromkeys(name for one in histories for name in one.recipe.data.sources))
    tasks = list(dict.fromkeys(name for one in histories for name in one.metrics if name.startswith(TASKS)))
    task_charts = (_Chart(name.removeprefix(TASKS), name, "plain") for name in tasks[:_TASK_METRICS_DRAWN])
    curves = drawn(itertools.chain(_main_charts(sources), task_charts))
    if curves:
        attempts = [(one.attempts, charts.Style(index)) for index, one in enumerate(histories)]
        curves["Workers over time"] = {"time": charts.workers(attempts, one_clock)}
    samples: dict[str, str] = {}
    for one in sampled:
        if one.recipe.data.sources.keys() - samples.keys():
            samples = read_source_samples(one.run) | samples
    return {
        "number": number,
        "histories": histories,
        "styles": {one.label: charts.Style(index) for index, one in enumerate(histories)},
        "units": units,
        "charts": curves,
        "source_charts": drawn(_source_charts(sources)),
        "replying": [one for one in sampled if one.replies],
        "samples": samples,
        "curated": list(_curated_sources(sampled)),
    }


def _curated_sources(histories: Sequence[History]) -> Iterator[dict[str, Any]]:
    """Runs that curate a source alike share its entry."""
    shown: list[Curation] = []
    for history, name, source in ((one, *pair) for one in histories for pair in one.corpus.sources.items()):
        if (curation := source.curation) and curation not in shown:
            shown.append(curation)
            drawn = curation.histograms if len(shown) <= _CURATED_DRAWN else []
            yield {
                "title": f"{name} in {history.label}",
                "header": HEADER,
                "rows": rule_rows(curation),
                "notes": list(curation_notes(curation)),
                "charts": {_histogram_title(one): charts.histogram(one) for one in drawn},
            }


def _histogram_title(drawn: Histogram) -> str:
    thresholds = " and ".join(f"{one:,g}" for one in drawn.thresholds)
    return drawn.signal + f", threshold {thresholds}" * bool(thresholds)


def _main_charts(sources: list[str]) -> Iterator[_Chart]:
    yield _Chart("Training loss", "loss", "loss")
    title = f"Validation loss: {sources[0]}" if len(sources) == 1 else "Validation loss"
    yield _Chart(title, "validation_loss", "loss")
    yield _Chart("Gradient norm", "grad_norm", "log")
    yield _Chart("Learning rate", "learning_rate", "rate")
    for name in (*OBJECTIVE_METRICS, "expert_imbalance"):
        yield _Chart(name.replace("_", " ").capitalize(), name, "plain")
    yield _Chart("Tokens a second", "tokens_per_second", "count")


def _source_charts(sources: list[str]) -> Iterator[_Chart]:
    for source in sources[:_SOURCES_DRAWN] if len(sources) > 1 else ():
        yield _Chart(f"Training loss: {source}", f"loss/{source}", "loss")
        yield _Chart(f"Validation loss: {source}", f"validation_loss/{source}", "loss")


def _lines(histories: list[History], chart: _Chart, unit: str) -> Iterator[charts.Line]:
    for index, history in enumerate(histories):
        if not (curve := history.metrics.get(chart.metric)):
            continue
        place = history.tokens_at if unit == "tokens" else np.array
        restarts = [start.step for start in history.restarts] * (
            chart.metric in ("loss", "tokens_per_second")
        )
        skipped = history.skipped[:: len(history.skipped) // _SKIPS_SHOWN + 1] * (
            chart.metric in ("loss", "grad_norm")
        )
        best = None
        if chart.metric == "validation_loss" and history.best_step and history.best_loss is not None:
            best = place([history.best_step])[0], history.best_loss
        yield charts.Line(
            charts.Style(index), place(curve.steps), np.array(curve.y), place(restarts), place(skipped), best
        )
