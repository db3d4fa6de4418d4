"""Writes a study's scores as the paper's CSV files, and as curves averaged over the seeds."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.languages.models import MARKER, NO_MARKER, TrainedModel
from rayapp.languages.paper_corpus import label
from rayapp.languages.scoring import first_marker
from rayapp.recipe.languages import Study
from rayapp.sweeps.results import spreadsheet_cell

PERPLEXITY, SURPRISAL, DIFFERENCE = "perplexity", "marker_surprisal", "surprisal_difference"
_TITLES = {
    PERPLEXITY: "Perplexity (geometric mean)",
    SURPRISAL: "Marker surprisal, bits",
    DIFFERENCE: "No marker less marker, bits",
}
_CURVE_COLUMNS = "measure language test_language position_embeddings step seeds mean low high"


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


def write_results(models: list[TrainedModel], settings: Study, folder: str) -> list[Curve]:
    points: dict[tuple[str, str, str, bool], dict[int, dict[int, float]]] = defaultdict(dict)
    for model in models:
        for (measure, test), values in _write_tables(model, settings, folder).items():
            points[measure, model.language, test, model.position_embeddings][model.seed] = values
    curves = [_curve(key, by_seed) for key, by_seed in points.items()]
    rows = (row for curve in curves for row in _rows(curve))
    _write_csv(storage.join(folder, "curves.csv"), [_CURVE_COLUMNS.split(), *rows])
    storage.write_bytes(storage.join(folder, "curves.svg"), _figure(curves).encode())
    return curves


def geometric_mean_perplexity(losses: np.ndarray) -> float:
    return math.exp(losses.mean())


def margin_of_error(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% t interval of each column's mean."""
    from scipy import stats

    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def _write_tables(
    model: TrainedModel, settings: Study, folder: str
) -> dict[tuple[str, str], dict[int, float]]:
    """Writes one model's CSV files. Returns its means by measure and test language, then by step."""
    losses = {one.checkpoint.step: one.losses() for one in model.tasks}
    variant = "" if model.position_embeddings else "_no_positional_encodings"
    stem = f"{label(model.language)}_{settings.train_set}{variant}/{settings.weights}_seed{model.seed}"
    measures = {}
    for test, sample in model.samples.items():
        columns: dict[str, Any] = {"Sentences": [model.decode(one.tolist()) for one in sample]}
        columns |= {f"Perplexities (ckpt {step})": np.exp(own[test]) for step, own in losses.items()}
        _write_columns(storage.join(folder, "perplexity_results", f"{stem}_test_{label(test)}.csv"), columns)
        measures[PERPLEXITY, test] = {n: geometric_mean_perplexity(own[test]) for n, own in losses.items()}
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


def _curve(key: tuple[str, str, str, bool], points: dict[int, dict[int, float]]) -> Curve:
    steps = sorted(set.intersection(*map(set, points.values())))
    by_seed = {seed: [own[step] for step in steps] for seed, own in points.items()}
    values = np.array(list(by_seed.values()))
    margin = margin_of_error(values).tolist() if len(by_seed) > 1 else None
    return Curve(*key, steps, by_seed, values.mean(0).tolist(), margin)


def _rows(curve: Curve) -> Iterable[list[Any]]:
    which = curve.measure, curve.language, curve.test_language, curve.position_embeddings
    for place, (step, mean) in enumerate(zip(curve.steps, curve.mean, strict=True)):
        interval = [mean - curve.margin[place], mean + curve.margin[place]] if curve.margin else ["", ""]
        yield [*which, step, len(curve.by_seed), mean, *interval]


def _figure(curves: list[Curve]) -> str:
    """Draws a panel for each measure, family and kind of positions. Curves compare only within one."""
    from rayapp.reporting.charts import Band, Panel, panels

    own = [curve for curve in curves if curve.language == curve.test_language]
    colours = {name: number for number, name in enumerate(dict.fromkeys(curve.language for curve in own))}
    grouped: dict[tuple[str, str], list[Band]] = defaultdict(list)
    for curve in own:
        family = "own functions" if ":" in curve.language else curve.language.partition("_")[0]
        title = family + ", no position embeddings" * (not curve.position_embeddings)
        band = Band(label(curve.language), colours[curve.language], curve.steps, curve.mean, curve.margin)
        grouped[title, curve.measure].append(band)
    return panels(
        [Panel(title, _TITLES[of], of == PERPLEXITY, bands) for (title, of), bands in grouped.items()]
    )


def _write_columns(uri: str, columns: dict[str, Any]) -> None:
    rows = enumerate(zip(*columns.values(), strict=True))
    _write_csv(uri, [["", *columns], *([number, *cells] for number, cells in rows)])


def _write_csv(uri: str, rows: list[list[Any]]) -> None:
    text = io.StringIO()
    cells = ([spreadsheet_cell(one) if isinstance(one, str) else str(one) for one in row] for row in rows)
    csv.writer(text).writerows(cells)
    storage.write_bytes(uri, text.getvalue().encode())
