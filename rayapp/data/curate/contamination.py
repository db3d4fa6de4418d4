"""Find the documents that share a long run of words with a benchmark's text."""

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data.curate import tables
from rayapp.data.curate.documents import Batch
from rayapp.data.curate.measure import Columns, Measure
from rayapp.data.curate.words import Words
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.delimited import HEADER_ADVICE
from rayapp.data.read.field_paths import json_or_itself
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import InputFile
from rayapp.data.read.fingerprints import fingerprint_file
from rayapp.data.read.pieces import Piece, RecordChunks
from rayapp.data.read.reader import ReadOptions, Span, SpanReader
from rayapp.errors import UserError

MAX_CHARS = 256 << 20
_SHORTEST_FIELD_WORDS = 8
"""A field with fewer words than a run must match whole. One with fewer than these is too common to go by."""
CLEAN = np.iinfo(np.uint32).max


@dataclass(frozen=True)
class Contamination(Measure):
    index: str
    """The name of the table of the benchmarks' runs of words."""
    words: int
    folder: str

    @property
    def identity(self) -> list[object]:
        return [type(self).__name__, self.version, self.index]

    def __call__(self, batch: Batch) -> Columns:
        index, found = _index(self.folder, self.index), np.full(len(batch.texts), CLEAN, np.uint32)
        texts = [f"{one.instructions}\n{one.text}" for one in batch.documents]
        shortest = min(self.words, _SHORTEST_FIELD_WORDS)
        for words in _both_ways(texts):
            firsts, hashes = words.runs(shortest)
            candidates = firsts[index.may_begin(hashes)]
            for length in range(shortest, self.words + 1):
                firsts, hashes = words.runs(length, candidates)
                np.minimum.at(found, words.text_of[firsts], index.file_of(hashes))
        return {"benchmark": found}


def _both_ways(texts: list[str]) -> Iterator[Words]:
    """A copy may have lost its punctuation, as in `dont`, or have spaces for it, as in `well known`."""
    return (Words(texts, punctuation_separates) for punctuation_separates in (False, True))


class _Index:
    def __init__(self, columns: Columns) -> None:
        self._hashes, self._files = columns["hash"], columns["file"]
        # Nearly all runs miss this table, which spares them a search.
        self._shift = 64 - min(29, len(self._hashes).bit_length() + 5)
        self._beginnings = np.zeros(1 << 64 - self._shift, bool)
        self._beginnings[columns["beginning"] >> self._shift] = True

    def may_begin(self, hashes: np.ndarray) -> np.ndarray:
        return self._beginnings[hashes >> self._shift]

    def file_of(self, hashes: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._hashes, hashes) % len(self._hashes)
        return np.where(self._hashes[places] == hashes, self._files[places], CLEAN)


@functools.lru_cache(maxsize=1)
def _index(folder: str, name: str) -> _Index:
    return _Index(tables.read(folder, name))


def indexed(
    files: list[InputFile], words: int, folder: str, stored: Container[str], warn: Callable[[str], None]
) -> Contamination:
    """Store the runs of words in every text field of the files, unless that has been done."""
    contents = [(fingerprint_file(file), file.format, file.compression) for file in files]
    name = f"{storage.digest(tables.FORMAT, Contamination.version, contents, words)}.index"
    if name not in stored:
        _write_index(files, words, folder, name)
    with_runs = tables.read_counts(folder, name)["runs"]
    for file in (file for file, count in zip(files, with_runs, strict=True) if not count):
        warn(
            f"data.decontaminate: {file.name} has no field of {min(words, _SHORTEST_FIELD_WORDS)} words, so it matches nothing."
        )
    return Contamination(name, words, folder)


def _write_index(files: list[InputFile], length: int, folder: str, name: str) -> None:
    shortest, parts, size = min(length, _SHORTEST_FIELD_WORDS), [], 0
    for number, file in enumerate(files):
        for texts in _texts_of(file):
            if max(size := size + sum(map(len, texts)), file.size) > MAX_CHARS:
                raise UserError(
                    f"data.decontaminate: with {file.name}, its files hold over {MAX_CHARS >> 20} MB of text."
                )
            for words in _both_ways(texts or [""]):
                short = np.flatnonzero((words.counts >= shortest) & (words.counts < length))
                firsts = np.r_[words.runs(length)[0], words.bounds[short]]
                ends = np.minimum(firsts + length, words.bounds[1:][words.text_of[firsts]])
                origin = np.full(len(firsts), number, np.uint32)
                parts.append((words.hashes(firsts, ends), words.hashes(firsts, firsts + shortest), origin))
    if not any(len(hashes) for hashes, _, _ in parts):
        raise UserError(
            f"data.decontaminate: its files have no field of {shortest} words, so nothing could match them."
        )
    hashes, beginnings, origins = map(np.concatenate, zip(*parts, strict=True))
    distinct, earliest = np.unique(hashes, return_index=True)
    columns = {"hash": distinct, "beginning": beginnings[earliest], "file": origins[earliest]}
    tables.write(folder, name, [columns], {"runs": np.bincount(origins, minlength=len(files)).tolist()})


def _texts_of(file: InputFile) -> Iterator[list[str]]:
    def fields(record: object) -> list[str]:
        texts = list(texts_in(record))
        if file.format == "text":  # It may have one question on each line.
            return [*texts, *(line for text in texts for line in text.splitlines())]
        inner = (json_or_itself(text) for text in texts if text.lstrip().startswith(("{", "[")))
        return [*texts, *(text for value in inner if not isinstance(value, str) for text in texts_in(value))]

    piece = Piece((Span(file, file.size),), ReadOptions(fields=True, may_skip=False), "")
    try:
        if file.format in DELIMITED:  # A table may have no header, and then its first row is taken for one.
            first = next(iter(SpanReader(piece.spans[0], piece.reading)), None)
            yield list(first[1]) if first else []
        for records, _, _ in RecordChunks(piece, lambda _: fields, lambda texts: sum(map(len, texts))):
            yield [text for record in records for text in record]
    except UserError as error:
        advice = "The first line must name each column once"
        raise UserError(f"data.decontaminate: {str(error).replace(HEADER_ADVICE, advice)}") from None
