"""A study's scores as the paper's CSV files, and as curves over the seeds."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.languages.folders import label
from rayapp.languages.models import MARKER, NO_MARKER, Model
from rayapp.languages.scoring import first_marker, geometric_mean_perplexity
from rayapp.recipe.languages import Study
from rayapp.sweeps.results import spreadsheet_cell

PERPLEXITY, SURPRISAL, DIFFERENCE = "perplexity", "marker_surprisal", "surprisal_difference"
_TITLES = {
    PERPLEXITY: "Perplexity (geometric mean)",
    SURPRISAL: "Marker surprisal, bits",
    DIFFERENCE: "No marker less marker, bits",
}


@dataclass(frozen=True)
class Curve:
    measure: str
    language: str
    test_language: str
    position_embeddings: bool
    steps: list[int]
    by_seed: dict[int, list[float]]
    mean: list[float]
    margin: list[float] | None
    """Half the width of a 95% t interval. None with one seed."""


def write_results(models: list[Model], settings: Study, folder: str) -> list[Curve]:
    points: dict[tuple[str, str, str, bool], dict[int, dict[int, float]]] = defaultdict(dict)
    for model in models:
        for (measure, test), values in _write_tables(model, settings, folder).items():
            points[measure, model.language, test, model.position_embeddings][model.seed] = values
    curves = [_curve(*key, by_seed) for key, by_seed in points.items()]
    heading = [
        "measure",
        "language",
        "test_language",
        "position_embeddings",
        "step",
        "seeds",
        "mean",
        "low",
        "high",
    ]
    _write_csv(storage.join(folder, "curves.csv"), heading, (row for one in curves for row in _rows(one)))
    storage.write_bytes(storage.join(folder, "curves.svg"), _figure(curves).encode())
    return curves


def t_quantile(degrees: int) -> float:
    """For a two-sided 95% interval. With t = sqrt(n) tan(a), the density of the angle a is a power of its cosine."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def _write_tables(model: Model, settings: Study, folder: str) -> dict[tuple[str, str], dict[int, float]]:
    """Returns each measure on each test language, by step."""
    losses = {one.checkpoint.step: one.losses() for one in model.scorings}
    variant = "" if model.position_embeddings else "_no_positional_encodings"
    stem = f"{label(model.language)}_{settings.train_set}{variant}/{settings.weights}_seed{model.seed}"
    measures = {}
    for test, sample in model.samples.items():
        columns: dict[str, Any] = {"Sentences": [model.decode(one.tolist()) for one in sample]}
        columns |= {f"Perplexities (ckpt {step})": np.exp(own[test]) for step, own in losses.items()}
        _write_columns(storage.join(folder, "perplexity_results", f"{stem}_test_{label(test)}.csv"), columns)
        measures[PERPLEXITY, test] = {
            step: geometric_mean_perplexity(own[test]) for step, own in losses.items()
        }
    if model.hop_sample:
        unmarked = [np.delete(one, first_marker(one, model.hop_markers)) for one in model.hop_sample]
        columns = {
            f"Sentences {which} Marker": [model.decode(one.tolist()) for one in sentences]
            for which, sentences in (("with", model.hop_sample), ("without", unmarked))
        }
        means, gaps = measures[SURPRISAL, model.language], measures[DIFFERENCE, model.language] = {}, {}
        for step, own in losses.items():
            marker, no_marker = own[MARKER] / math.log(2), own[NO_MARKER] / math.log(2)
            columns[f"Marker Token Surprisals (ckpt {step})"] = marker
            columns[f"No Marker Token Surprisals (ckpt {step})"] = no_marker
            means[step], gaps[step] = float(marker.mean()), float((no_marker - marker).mean())
        _write_columns(storage.join(folder, "hop_surprisal_results", f"{stem}.csv"), columns)
    return measures


def _curve(
    measure: str, language: str, test: str, positions: bool, points: dict[int, dict[int, float]]
) -> Curve:
    steps = sorted(set.intersection(*map(set, points.values())))
    by_seed = {seed: [own[step] for step in steps] for seed, own in points.items()}
    values, seeds = np.array(list(by_seed.values())), len(by_seed)
    margin = (
        (t_quantile(seeds - 1) * values.std(0, ddof=1) / math.sqrt(seeds)).tolist() if seeds > 1 else None
    )
    return Curve(measure, language, test, positions, steps, by_seed, values.mean(0).tolist(), margin)


def _rows(curve: Curve) -> Iterable[list[Any]]:
    which = curve.measure, curve.language, curve.test_language, curve.position_embeddings
    for place, (step, mean) in enumerate(zip(curve.steps, curve.mean, strict=True)):
        interval = [mean - curve.margin[place], mean + curve.margin[place]] if curve.margin else ["", ""]
        yield [*which, step, len(curve.by_seed), mean, *interval]


def _figure(curves: list[Curve]) -> str:
    """A panel for each measure, family and kind of positions, since only those within one can be compared."""
    from rayapp.reporting.charts import Band, Panel, panels

    own = [curve for curve in curves if curve.language == curve.test_language]
    colours = {name: number for number, name in enumerate(dict.fromkeys(curve.language for curve in own))}
    grouped: dict[tuple[str, str, bool], list[Band]] = defaultdict(list)
    for curve in own:
        family = "own functions" if ":" in curve.language else curve.language.partition("_")[0]
        band = Band(label(curve.language), colours[curve.language], curve.steps, curve.mean, curve.margin)
        grouped[curve.measure, family, curve.position_embeddings].append(band)
    return panels(
        [
            Panel(
                family + ", no position embeddings" * (not positions),
                _TITLES[measure],
                measure == PERPLEXITY,
                bands,
            )
            for (measure, family, positions), bands in grouped.items()
        ]
    )


def _write_columns(uri: str, columns: dict[str, Any]) -> None:
    rows = enumerate(zip(*columns.values(), strict=True))
    _write_csv(uri, ["", *columns], ([number, *cells] for number, cells in rows))


def _write_csv(uri: str, heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    cells = ([spreadsheet_cell(one) if isinstance(one, str) else str(one) for one in row] for row in rows)
    csv.writer(text).writerows([heading, *cells])
    storage.write_bytes(uri, text.getvalue().encode())
