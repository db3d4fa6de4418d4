"""What a sweep hands back: the ranking, trials.csv, best.yaml, and warnings about the winner."""

import csv
import io
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from rayapp import storage
from rayapp.recipe import dump_recipe
from rayapp.recipe.sweep import Range
from rayapp.sweeps.folder import RETRYABLE, SweepFolder, Trial, Values
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.ranges import contains, is_number, share_at

_EDGE_SHARE = 0.05
# Up to about this many, a repeated token is worth nearly as much as a new one.
HARMLESS_REPEATS = 4


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Best first. Scores compare only after equal training, so trials that got further come first."""

    def rank(trial: Trial) -> tuple[float, float]:
        if trial.score is None:
            return math.inf, trial.number
        return -math.inf if trial.status == "completed" else -trial.scored_at, trial.score

    return sorted(trials, key=rank)


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.score is not None), None)


def as_text(value: Any) -> str:
    """Write a value as an override would."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe(values: Values) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in values.items())


def write_table(sweep: SweepFolder, keys: Sequence[str], trials: Sequence[Trial]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["trial", "status", "steps", "score", *keys, "parameters", "tokens", "flops", "reason"])
    for trial in trials:
        counts = (count or "" for count in (trial.parameters, trial.tokens, trial.flops))
        cells = [*(trial.values[key] for key in keys), *counts, trial.reason]
        writer.writerow([trial.name, trial.status, trial.steps, trial.score, *map(spreadsheet_cell, cells)])
    storage.write_bytes(sweep.folder.path("trials.csv"), text.getvalue().encode(errors="backslashreplace"))


def spreadsheet_cell(value: Any) -> str:
    """Escape text that a spreadsheet would run as a formula."""
    looks_like_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * looks_like_formula + as_text(value)


def write_best(sweep: SweepFolder, planner: TrialPlanner, best: Trial) -> str:
    name, uri = planner.space.base.name, sweep.folder.path("best.yaml")
    recipe = planner.space.recipe(best.values | {"name": f"{name:.195}-best"})
    header = f"# The values of {best.name}, which scored {best.score:.4f} at step {best.scored_at:,}.\n"
    if shortened := planner.trial_overrides(best.values):
        overrides = (f"{key}={json.dumps(one, separators=(',', ': '))}" for key, one in shortened.items())
        header += f"# These overrides repeat that trial: {' '.join(shlex.join(overrides).splitlines())}\n"
    storage.write_bytes(uri, (header + dump_recipe(recipe, defaults=False)).encode())
    return uri


def search_warnings(parameters: dict[str, Range], trials: Sequence[Trial]) -> Iterator[str]:
    if not (best := best_of(trials)):
        return
    if best.status != "completed":
        yield f"No trial has reached its end. {best.name} leads those that got furthest."
    if lacking := [trial.name for trial in trials if trial.status in RETRYABLE]:
        yield (
            f"{len(lacking)} of {len(trials)} trials failed or ran out of memory, {lacking[0]} among them. "
            "Running the sweep again retries them."
        )
    for key, span in parameters.items():
        tried = [one.values[key] for one in trials]
        if key != "seed" and (edge := _edge_warning(span, best.values[key], tried)):
            yield f"The best {key}, {best.values[key]:g}, {edge}"


def _edge_warning(span: Range, value: Any, tried: list[Any]) -> str | None:
    numbers = list(filter(is_number, tried))
    if not is_number(value) or value == 0 or min(numbers) == max(numbers):
        return None
    listed = span.listed or not contains(span, value)
    share = (value - min(numbers)) / (max(numbers) - min(numbers)) if listed else share_at(span, value)
    outermost = {min(numbers): "lower", max(numbers): "upper"}.get(value)
    if outermost if listed else min(share, 1 - share) <= _EDGE_SHARE:
        return (
            f"is at the {'lower' if share < 0.5 else 'upper'} edge of the range. "
            "Extend the range there and run the sweep again: finished trials are kept."
        )
    return outermost and (
        f"is at the {outermost} edge of the values tried. More trials, or a wider range, may find a better "
        "one beyond it, unless sweep.max_repeats rules those out."
    )


def blend_warnings(planner: TrialPlanner, best: Trial) -> Iterator[str]:
    blended = any(key.startswith("data.sources.") and ".weight" in key for key in best.values)
    name, repeats = planner.most_repeated(best.values)
    if blended and not planner.space.settings.max_repeats and repeats > HARMLESS_REPEATS:
        yield (
            f"At full length the best blend sees {name} {repeats:,.1f} times, and may memorise it. "
            "sweep.max_repeats rules such blends out."
        )
