"""The work of one task: a piece of input becomes one shard."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data import shards
from rayapp.data.encoders import Disagreement, Encode, Encoded, encoders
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
        return storage.digest(shards.FORMAT, self.piece.fingerprint, self.tokenizer.fingerprint)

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


def _write_with(task: ShardTask, backend: str, encode: Encode) -> shards.Footer:
    batches = _Batches(task.piece)
    with shards.shard_writer(task.uri, shards.token_dtype(task.tokenizer.vocab_size)) as shard:
        for texts, files, lines in batches:
            shard.add(*_delimit(encode(texts), task.tokenizer), files, lines)
        _require_unchanged(task.piece)
        return shard.finish(batches.lines, batches.skipped, batches.first_skipped, backend)


class _Batches:
    """A piece's documents, a few megabytes at a time, with each one's file and line."""

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self.lines = self.skipped = 0
        self.first_skipped: tuple[int, int, str] | None = None

    def __iter__(self) -> Iterator[tuple[list[str], list[int], list[int]]]:
        texts, files, lines, chars = [], [], [], 0
        for file, span in enumerate(self._piece.spans):
            reader = SpanReader(span, self._piece.reading)
            for record in reader:
                if isinstance(record, BadRecord):
                    self.skipped += 1
                    self.first_skipped = self.first_skipped or (file, *record)
                    continue
                texts.append(record.text)
                files.append(file)
                lines.append(record.line)
                if (chars := chars + len(record.text)) >= _BATCH_CHARS:
                    yield texts, files, lines
                    texts, files, lines, chars = [], [], [], 0
            self.lines = reader.lines
        if texts:
            yield texts, files, lines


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
