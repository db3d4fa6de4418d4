"""Measure a piece's documents and store their signals, or read them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.curate import tables
from rayapp.data.curate.documents import Batches
from rayapp.data.curate.measure import Columns, Identity, Measure
from rayapp.data.read.fingerprints import unchanged
from rayapp.data.read.pieces import Piece
from rayapp.errors import UserError


def piece_key(piece: Piece) -> str:
    """Decides which documents a piece has. No tokenizer is part of it."""
    return storage.digest(tables.FORMAT, piece.fingerprint, piece.reading.skip_bad_records)


def file_name(piece: Piece, measure: Measure) -> str:
    return f"{storage.digest(piece_key(piece), measure.identity)}.signals"


@dataclass(frozen=True)
class MeasureTask:
    piece: Piece
    measures: tuple[Measure, ...]
    folder: str


@storage.retrying
def measure_piece(task: MeasureTask) -> None:
    """Reads the piece once for all the measures."""
    batches = Batches(task.piece, with_records=any(one.needs_records for one in task.measures))
    found: dict[Measure, list[Columns]] = {measure: [] for measure in task.measures}
    documents = 0
    with unchanged(task.piece):
        for batch in batches:
            documents += len(batch.lines)
            for measure, columns in found.items():
                columns.append(measure(batch) | {"line": np.array(batch.lines, np.int64)})
    for measure, columns in found.items():
        counts = {"documents": documents, "skipped": batches.chunks.skipped}
        if isinstance(measure, Identity) and documents:
            keys = np.concatenate([one["split_key"] for one in columns])
            counts |= {"lowest_key": int(keys.min()), "highest_key": int(keys.max())}
        tables.write(task.folder, file_name(task.piece, measure), columns, counts)


def classify_with(score: Callable[[list[str]], np.ndarray], task: MeasureTask) -> None:
    (classifier,) = task.measures
    measure_piece(replace(task, measures=(replace(classifier, score=score),)))  # type: ignore[call-arg]


class PieceCounts(NamedTuple):
    documents: int
    skipped: int
    lowest_key: int = 1 << 64
    highest_key: int = 0


@dataclass(frozen=True)
class CountTask:
    """Gathers the counts of many pieces, so that the driver need not read a file for each."""

    pieces: Sequence[Piece]
    folder: str

    @property
    def name(self) -> str:
        return storage.digest("counts", [file_name(piece, Identity()) for piece in self.pieces])

    def run(self) -> Any:
        return [tables.read_counts(self.folder, file_name(piece, Identity())) for piece in self.pieces]


class Signals:
    """The stored signals of one piece that has documents. Each measure's are read when they are first needed."""

    def __init__(self, piece: Piece, folder: str) -> None:
        self._piece, self._folder = piece, folder
        self.identity = tables.read(folder, file_name(piece, Identity()))
        self._read: dict[Measure, Columns] = {Identity(): self.identity}

    def __len__(self) -> int:
        return len(self.identity["line"])

    def of(self, measure: Measure) -> Columns:
        if measure not in self._read:
            self._read[measure] = columns = tables.read(self._folder, file_name(self._piece, measure))
            require_same_documents(self._piece, np.array_equal(columns["line"], self.identity["line"]))
        return self._read[measure]

    def place(self, index: int) -> str:
        return self._piece.spans[self.identity["file"][index]].place(int(self.identity["line"][index]))


def require_same_documents(piece: Piece, same: bool) -> None:
    if not same:
        raise UserError(
            f"{piece.spans[0].file.name} gave other documents than when it was last read. A run's input must stay "
            "as it was, and a transform must give the same records each time."
        )
