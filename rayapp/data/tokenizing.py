"""The work of one task: a piece of input becomes one shard."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data import shards
from rayapp.data.chat.encoding import side_encoder
from rayapp.data.encoders import Disagreement, Encode, Encoded, encoders
from rayapp.data.examples.records import WORD
from rayapp.data.examples.tokenizing import RULES, Examples, characters
from rayapp.data.formats import BadRecord
from rayapp.data.pieces import Piece
from rayapp.data.records import SpanReader
from rayapp.data.tokenizer import StoredTokenizer
from rayapp.errors import UserError

_BATCH_CHARS = 2 << 20


@dataclass(frozen=True)
class ShardTask:
    piece: Piece
    tokenizer: StoredTokenizer
    tokens_folder: str

    @functools.cached_property
    def shard_id(self) -> str:
        parts = self.piece.fingerprint, self.tokenizer.fingerprint
        if not self.piece.reading.shaping:
            return storage.digest(shards.FORMAT, *parts)
        chat = self.tokenizer.chat
        return storage.digest(shards.EXAMPLE_FORMAT, *parts, RULES, chat and astuple(chat))

    @property
    def examples(self) -> Examples:
        assert self.piece.reading.shaping
        return Examples(side_encoder(self.tokenizer, self.tokens_folder), self.piece.reading.shaping)

    @property
    def uri(self) -> str:
        return storage.join(self.tokens_folder, shards.shard_name(self.shard_id))


@storage.patient
def write_shard(task: ShardTask) -> tuple[str, shards.Footer]:
    for backend, encode in encoders(task.tokenizer, task.tokens_folder):
        try:
            return task.shard_id, _write_with(task, backend, encode)
        except Disagreement:
            continue  # Nothing that this library wrote is kept.
    raise AssertionError("the reference cannot disagree with itself")


def try_first_example(task: ShardTask) -> None:
    """A template that cannot render a source is found here, before a cluster is started for it."""
    if task.piece.reading.shaping:
        next(iter(SpanReader(task.piece.spans[0], task.piece.reading, task.examples.mark)), None)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A batch of examples is many small objects, which the garbage collector would walk again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_rarely()
def _write_with(task: ShardTask, backend: str, encode: Encode) -> shards.Footer:
    examples = task.examples if task.piece.reading.shaping else None
    batches = _Batches(task.piece, examples)
    dtype = WORD if examples else shards.token_dtype(task.tokenizer.vocab_size)
    with shards.shard_writer(task.uri, dtype, bool(examples)) as shard:
        for values, files, lines in batches:
            if examples:
                located = zip(files, lines, values, strict=True)
                shard.append(
                    *examples.encode(
                        [(file, line, one) for file, line, made in located for one in made], encode
                    )
                )
            else:
                shard.add(*_delimit(encode(values), task.tokenizer), files, lines)
        _require_unchanged(task.piece)
        return shard.finish(batches.lines, batches.skipped, batches.first_skipped, backend)


class _Batches:
    """A piece's documents or marked examples, a few megabytes at a time, with each one's file and line."""

    def __init__(self, piece: Piece, examples: Examples | None) -> None:
        self._piece, self._examples = piece, examples
        self.lines = self.skipped = 0
        self.first_skipped: tuple[int, int, str] | None = None

    def __iter__(self) -> Iterator[tuple[list[Any], list[int], list[int]]]:
        values, files, lines, chars = [], [], [], 0
        interpret = self._examples.mark if self._examples else None
        for file, span in enumerate(self._piece.spans):
            reader = SpanReader(span, self._piece.reading, interpret)
            for record in reader:
                if isinstance(record, BadRecord):
                    self.skipped += 1
                    self.first_skipped = self.first_skipped or (file, *record)
                    continue
                line, value = record
                values.append(value)
                files.append(file)
                lines.append(line)
                if (
                    chars := chars + (len(value) if isinstance(value, str) else characters(value))
                ) >= _BATCH_CHARS:
                    yield values, files, lines
                    values, files, lines, chars = [], [], [], 0
            self.lines = reader.lines
        if values:
            yield values, files, lines


def _delimit(encoded: Encoded, tokenizer: StoredTokenizer) -> Encoded:
    """Put the tokenizer's prefix before each document and its end-of-text token after."""
    lengths = encoded.lengths + len(tokenizer.prefix_ids) + 1
    ends = np.cumsum(lengths)
    ids = np.empty(ends[-1], shards.token_dtype(tokenizer.vocab_size))
    is_text = np.ones(len(ids), bool)
    marks = [(ends - lengths + offset, token) for offset, token in enumerate(tokenizer.prefix_ids)]
    for positions, token in [*marks, (ends - 1, tokenizer.end_id)]:
        ids[positions], is_text[positions] = token, False
    ids[is_text] = encoded.ids
    return Encoded(ids, lengths)


def _require_unchanged(piece: Piece) -> None:
    """A file that is still being written would be stored under the name of its earlier content."""
    for span in piece.spans:
        fs, path = storage.filesystem(span.file.uri)
        if span.file.stamp and fs.size(path) != span.file.size:
            raise UserError(f"{span.file.name} changed while it was read. Run again when it is complete.")
