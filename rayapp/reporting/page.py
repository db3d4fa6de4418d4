"""One HTML page that needs nothing else: no script, no font, no request."""

import itertools
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from rayapp import storage
from rayapp.recipe import Recipe
from rayapp.recipe.loading import flat_keys
from rayapp.recipe.sweep import Range
from rayapp.reporting import charts
from rayapp.reporting.history import Curve, History, read_history, read_samples
from rayapp.reporting.text import printable
from rayapp.runs.folder import RunFolder
from rayapp.sweeps import results
from rayapp.sweeps.ledger import UNFINISHED, Ledger, Trial
from rayapp.sweeps.ranges import is_number

_TRIALS_DRAWN = 40
_SOURCES_DRAWN = 24


class Chart(NamedTuple):
    title: str
    svg: Markup


def page(runs: Sequence[RunFolder], sweeps: Sequence[Ledger]) -> str:
    sections = [*map(_sweep_section, sweeps), *([_runs_section(runs)] if runs else [])]
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown)
    environment.filters["text"] = results.as_text
    names = dict.fromkeys(folder.name for folder in [*(ledger.folder for ledger in sweeps), *runs])
    return environment.from_string(template).render(title=", ".join(names), sections=sections)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _sweep_section(ledger: Ledger) -> dict[str, Any]:
    recipe, trials = ledger.frozen().recipe, results.ranked(ledger.trials())
    assert recipe.sweep
    parameters, best = recipe.sweep.parameters, results.best_of(trials)
    started = (run for run in map(ledger.run_of, trials) if storage.exists(run.path("run.json")))
    drawn = list(itertools.islice(started, _TRIALS_DRAWN))
    histories = [read_history(run, run.name) for run in drawn]
    tried = [
        trial
        for trial in trials
        if trial.status != "skipped" and (trial.score or trial.status not in UNFINISHED)
    ]
    return _common(histories, drawn[:1], one_clock=True) | {
        "name": ledger.folder.name,
        "settings": recipe.sweep,
        "compares": not recipe.train.spec.predicts_tokens,
        "trials": trials,
        "best": best,
        "best_values": best and results.describe(best.values),
        "steps": sum(trial.steps for trial in trials),
        "doubts": list(results.doubts(parameters, trials)),
        "score_charts": [
            Chart(
                f"Score against {key}",
                Markup(charts.scores(tried, key, _is_logarithmic(span, key, tried), best)),
            )
            for key, span in parameters.items()
            if tried
        ],
        "shared": {key: value for key, value in _keys(recipe).items() if key not in parameters},
        "differing": {},
    }


def _is_logarithmic(span: Range, key: str, trials: Sequence[Trial]) -> bool:
    values = [trial.values[key] for trial in trials]
    spread = span.listed and all(map(is_number, values)) and max(values) >= 20 * min(values)
    return bool(span.loguniform or spread)


def _runs_section(runs: Sequence[RunFolder]) -> dict[str, Any]:
    names = [run.name for run in runs]
    histories = [read_history(run, run.name if names.count(run.name) == 1 else run.uri) for run in runs]
    recipes = [_keys(history.recipe) for history in histories]
    columns = {key: [recipe.get(key) for recipe in recipes] for key in itertools.chain(*recipes)}
    differing = {key: values for key, values in columns.items() if any(one != values[0] for one in values)}
    return _common(histories, runs, one_clock=False) | {
        "differing": differing,
        "shared": {key: values[0] for key, values in columns.items() if key not in differing},
    }


def _keys(recipe: Recipe) -> dict[str, Any]:
    """Without `tracking`, whose URI may hold a password."""
    keys = flat_keys(recipe.model_dump(exclude={"name", "sweep", "tracking"}))
    return {key: value for key, value in keys.items() if value not in (None, [])}


def _common(histories: list[History], sampled: Sequence[RunFolder], one_clock: bool) -> dict[str, Any]:
    palette = itertools.chain(charts.COLOURS, itertools.repeat(charts.GREY))
    colours = {history.label: colour for history, colour in zip(histories, palette, strict=False)}
    return {
        "histories": histories,
        "colours": colours,
        "charts": _curves(histories, colours, one_clock)
        if any(history.steps for history in histories)
        else [],
        "samples": {name: text for run in reversed(sampled) for name, text in read_samples(run).items()},
    }


def _curves(histories: list[History], colours: dict[str, str], one_clock: bool) -> list[Chart]:
    def chart(title: str, curves: list[Curve], marked: bool = False, counts: bool = False) -> Chart:
        drawn = [
            charts.Line(curve, colours[one.label], [stint.step for stint in one.restarts if marked])
            for one, curve in zip(histories, curves, strict=True)
        ]
        return Chart(title, Markup(charts.lines(drawn, counts)))

    sources = list(dict.fromkeys(source for history in histories for source in history.validation))
    measures = dict.fromkeys(name for history in histories for name in history.measures)
    workers = charts.workers([(one.stints, colours[one.label]) for one in histories], one_clock)
    return [
        chart("Training loss", [history.loss for history in histories], marked=True),
        *(
            chart(f"Validation loss: {name}", [one.validation.get(name, Curve([], [])) for one in histories])
            for name in sources[:_SOURCES_DRAWN]
        ),
        *(
            chart(
                name.replace("_", " ").capitalize(),
                [one.measures.get(name, Curve([], [])) for one in histories],
            )
            for name in measures
        ),
        chart("Tokens a second", [history.speed for history in histories], marked=True, counts=True),
        Chart("Workers over time", Markup(workers)),
    ]
