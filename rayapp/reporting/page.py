"""The report: one self-contained HTML page, which loads no script, font or image."""

import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2

from rayapp import storage
from rayapp.recipe import Recipe
from rayapp.recipe.loading import flat_keys
from rayapp.recipe.sweep import Range
from rayapp.reporting import charts
from rayapp.reporting.history import OBJECTIVE_METRICS, Curve, History, read_samples
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import printable
from rayapp.runs.folder import RunFolder
from rayapp.sweeps import results
from rayapp.sweeps.folder import UNFINISHED, SweepFolder, Trial
from rayapp.sweeps.ranges import is_number

_TRIALS_DRAWN = 40
_SOURCES_DRAWN = 24

RunScores = dict[str, list[Any]]
"""By evaluation, the `Scores` of the model and of its int8 copy."""


def render_page(runs: Sequence[RunFolder], sweeps: Sequence[SweepFolder], scores: Sequence[RunScores]) -> str:
    """`scores` has an entry for each run."""
    sections = [*map(_sweep_section, sweeps), *([_runs_section(runs, scores)] if runs else [])]
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown)
    environment.filters["text"] = results.as_text
    names = dict.fromkeys(folder.name for folder in [*(sweep.folder for sweep in sweeps), *runs])
    return environment.from_string(template).render(title=", ".join(names), sections=sections)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _sweep_section(sweep: SweepFolder) -> dict[str, Any]:
    recipe, trials = sweep.frozen().recipe, results.ranked(sweep.trials())
    assert recipe.sweep
    parameters, best = recipe.sweep.parameters, results.best_of(trials)
    started = (run for run in map(sweep.run_of, trials) if storage.exists(run.path("run.json")))
    drawn = list(itertools.islice(started, _TRIALS_DRAWN))
    histories = [History(run, run.name) for run in drawn]
    tried = [one for one in trials if one.status != "skipped" and (one.score or one.status not in UNFINISHED)]
    return _curves_and_samples(histories, drawn[:1], one_clock=True) | {
        "name": sweep.folder.name,
        "settings": recipe.sweep,
        "compares": not recipe.train.spec.predicts_tokens,
        "trials": trials,
        "best": best,
        "best_values": best and results.describe(best.values),
        "steps": sum(trial.steps for trial in trials),
        "warnings": list(results.search_warnings(parameters, trials)),
        "score_charts": {
            f"Score against {key}": charts.scores(tried, key, _is_logarithmic(span, key, tried), best)
            for key, span in parameters.items()
            if tried
        },
        "shared": {key: value for key, value in _keys(recipe).items() if key not in parameters},
    }


def _is_logarithmic(span: Range, key: str, trials: Sequence[Trial]) -> bool:
    values = [trial.values[key] for trial in trials]
    spread = span.listed and all(map(is_number, values)) and max(values) >= 20 * min(values)
    return bool(span.loguniform or spread)


def _runs_section(runs: Sequence[RunFolder], scores: Sequence[RunScores]) -> dict[str, Any]:
    names = [run.name for run in runs]
    histories = [History(run, run.name if names.count(run.name) == 1 else run.uri) for run in runs]
    recipes = [_keys(history.recipe) for history in histories]
    columns = {key: [recipe.get(key) for recipe in recipes] for key in itertools.chain(*recipes)}
    differing = {key: values for key, values in columns.items() if any(one != values[0] for one in values)}
    return _curves_and_samples(histories, runs, one_clock=False) | {
        "evaluations": [
            (history.label, name, *score_rows(models))
            for history, own in zip(histories, scores, strict=True)
            for name, models in own.items()
        ],
        "differing": differing,
        "shared": {key: values[0] for key, values in columns.items() if key not in differing},
    }


def _keys(recipe: Recipe) -> dict[str, Any]:
    """The recipe's keys, without `tracking`, whose URI may hold a password."""
    keys = flat_keys(recipe.model_dump(exclude={"name", "sweep", "tracking"}))
    return {key: value for key, value in keys.items() if value not in (None, [])}


def _curves_and_samples(
    histories: list[History], sampled: Sequence[RunFolder], one_clock: bool
) -> dict[str, Any]:
    palette = itertools.chain(charts.COLOURS, itertools.repeat(charts.GREY))
    colours = {history.label: colour for history, colour in zip(histories, palette, strict=False)}
    has_steps = any(history.steps for history in histories)
    return {
        "histories": histories,
        "colours": colours,
        "charts": dict(_curves(histories, colours, one_clock)) if has_steps else {},
        "samples": {name: text for run in reversed(sampled) for name, text in read_samples(run).items()},
    }


def _curves(histories: list[History], colours: dict[str, str], one_clock: bool) -> Iterator[tuple[str, str]]:
    """The title and the SVG of each chart."""
    metrics, validation = [one.metrics for one in histories], [one.validation for one in histories]

    def chart(curves: list[dict[str, Curve]], name: str, marked: bool = False, counts: bool = False) -> str:
        lines = [
            charts.Line(own[name], colours[one.label], [start.step for start in one.restarts if marked])
            for one, own in zip(histories, curves, strict=True)
            if name in own
        ]
        return charts.lines(lines, counts)

    yield "Training loss", chart(metrics, "loss", marked=True)
    for source in list(dict.fromkeys(itertools.chain(*validation)))[:_SOURCES_DRAWN]:
        yield f"Validation loss: {source}", chart(validation, source)
    for name in OBJECTIVE_METRICS:
        if any(name in own for own in metrics):
            yield name.replace("_", " ").capitalize(), chart(metrics, name)
    yield "Tokens a second", chart(metrics, "tokens_per_second", marked=True, counts=True)
    attempts = [(one.attempts, colours[one.label]) for one in histories]
    yield "Workers over time", charts.workers(attempts, one_clock)
