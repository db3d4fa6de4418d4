"""The first half of curation: find each source's rules, and measure the signals that are not stored yet."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.data.curate import contamination, tables
from rayapp.data.curate.fields import Classifier
from rayapp.data.curate.measure import Identity, Measure
from rayapp.data.curate.minhash import MinHash
from rayapp.data.curate.rules import rules_of
from rayapp.data.curate.signals import MeasureTask, file_name, measure_piece, piece_key
from rayapp.data.prepare.sources import Pieces
from rayapp.data.read.pieces import Piece
from rayapp.data.read.rewriting import Rewriting
from rayapp.errors import UserError
from rayapp.pipeline.benchmark_files import benchmark_files
from rayapp.pipeline.classifiers import find_classifier, start_classifying
from rayapp.pipeline.stored_tasks import intact_files, with_progress
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress


class Measuring:
    """What the curation of some sources needs to know of their documents. Making one checks their rules."""

    def __init__(self, recipe: Recipe, names: Sequence[str], pieces: Pieces, tokens_folder: str) -> None:
        """`pieces` are as they were cut. Of copies, the one in the earliest of `names` is kept."""
        data, self.recipe, self.tokens_folder = recipe.data, recipe, tokens_folder
        self.folder = tables.folder_in(tokens_folder)
        stored, near = intact_files(self.folder), data.deduplicate
        self.minhash = MinHash(near.ngram, near.bands, near.rows) if near and near.method == "near" else None
        self.benchmarks: list[str] = []
        self.warnings: list[str] = []
        benchmarks = None
        if data.decontaminate:
            files = benchmark_files(recipe, self.folder, self.warnings.append)
            self.benchmarks = [file.name for file in files]
            benchmarks = contamination.indexed(
                files, data.decontaminate.words, self.folder, stored, self.warnings.append
            )

        self.pieces, self.rules = {}, {}
        for name in (name for name in names if pieces[name, "train"]):
            key, source = f"data.sources.{name}", data.sources[name]
            if source.filters.c4 and pieces[name, "train"][0].reading.examples:
                raise UserError(
                    f"{key}.filters: c4 removes lines of plain text, and this source holds examples."
                )
            self.pieces[name] = [piece.rewritten(Rewriting.of(source)) for piece in pieces[name, "train"]]
            classifiers = {
                score: find_classifier(f"{key}.scores.{score}", one)
                for score, one in source.scores.items()
                if one.classifier
            }
            self.rules[name] = rules_of(key, source, classifiers, benchmarks)
        self.validation = list(self._validation(names, pieces)) if near else []
        """The pieces of validation files, as each source would have rewritten a copy of them."""
        self.pending_bytes = sum(task.piece.size for task in _missing(self.wanted(), self.folder, stored))

    def _validation(self, names: Sequence[str], pieces: Pieces) -> Iterator[Piece]:
        rewritings = [listed[0].rewriting for listed in self.pieces.values()]
        for piece in (piece for name in names for piece in pieces[name, "validation"]):
            fitting = (replace(one, lines=None) if piece.reading.examples else one for one in rewritings)
            yield from map(piece.rewritten, dict.fromkeys(fitting))

    def wanted(self) -> Iterator[tuple[Piece, list[Measure]]]:
        always: list[Measure] = [Identity(), *filter(None, [self.minhash])]
        for name, listed in self.pieces.items():
            measures = list(
                dict.fromkeys([*always, *(one for rule in self.rules[name] for one in rule.measures)])
            )
            yield from ((piece, measures) for piece in listed)
        yield from ((piece, always) for piece in self.validation)


def measure(wanted: Sequence[Measuring], cluster: Cluster, progress: Progress) -> None:
    """Each piece is read once for all of `wanted`, and once more for each classifier."""
    if not wanted:
        return
    folder = wanted[0].folder
    on_cpus, by_classifier = [], dict[Classifier, list[MeasureTask]]()
    for task in _missing((pair for one in wanted for pair in one.wanted()), folder, intact_files(folder)):
        for classifier in (one for one in task.measures if isinstance(one, Classifier)):
            by_classifier.setdefault(classifier, []).append(replace(task, measures=(classifier,)))
        if others := tuple(one for one in task.measures if not isinstance(one, Classifier)):
            on_cpus.append(replace(task, measures=others))
    if on_cpus:
        progress.note(f"Measuring {_megabytes(on_cpus)} into {folder}")
        with_progress(
            cluster.map(measure_piece, on_cpus, _some_files(on_cpus)), "piece", len(on_cpus), progress
        )
    for classifier, tasks in by_classifier.items():
        progress.note(f"Scoring {_megabytes(tasks)} with {classifier.location}")
        start = functools.partial(start_classifying, classifier, wanted[0].recipe.cluster.gpu_memory_limit)
        inputs = [*_some_files(tasks), *filter(storage.exists, [classifier.location]), folder]
        with_progress(cluster.map_on_devices(start, tasks, inputs), "piece", len(tasks), progress)


def _missing(
    wanted: Iterable[tuple[Piece, list[Measure]]], folder: str, stored: dict[str, int]
) -> list[MeasureTask]:
    by_piece: dict[str, tuple[Piece, dict[Measure, None]]] = {}
    for piece, measures in wanted:
        if missing := [one for one in measures if file_name(piece, one) not in stored]:
            by_piece.setdefault(piece_key(piece), (piece, {}))[1].update(dict.fromkeys(missing))
    return [MeasureTask(piece, tuple(measures), folder) for piece, measures in by_piece.values()]


def _megabytes(tasks: list[MeasureTask]) -> str:
    return f"{sum(task.piece.size for task in tasks) / 1e6:,.1f} MB"


def _some_files(tasks: list[MeasureTask]) -> list[str]:
    return list({task.piece.spans[0].file.uri for task in (tasks[0], tasks[-1])})
