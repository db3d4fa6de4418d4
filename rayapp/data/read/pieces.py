"""Cut input into pieces by the data alone, so that every cluster makes the same shards, and read a piece."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from rayapp import storage
from rayapp.data.read.columnar import parquet_file
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import MAX_DOCUMENT_CHARS, BadRecord
from rayapp.data.read.reader import ReadOptions, Span, SpanReader, opened
from rayapp.data.read.rewriting import Rewriting

PIECE_BYTES = 32 << 20
# A byte of a conversation is this much more work than a byte of text.
_EXAMPLE_COST = 8
# Opening a file costs about as much as reading this many bytes of it.
_FILE_OVERHEAD_BYTES = 16 << 10
_BATCH_CHARS = 2 << 20


@dataclass(frozen=True)
class Piece:
    spans: tuple[Span, ...]
    reading: ReadOptions
    fingerprint: str
    contents: tuple[str, ...] = ()
    """The fingerprint of each span's file."""
    rewriting: Rewriting = Rewriting()

    def rewritten(self, rewriting: Rewriting) -> "Piece":
        if not rewriting:
            return self
        return replace(
            self, rewriting=rewriting, fingerprint=storage.digest(self.fingerprint, rewriting.identity)
        )

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def cut_into_pieces(
    files: list[InputFile], fingerprints: list[str], reading: ReadOptions, rules: Sequence[object] = ()
) -> list[Piece]:
    """`rules` are whatever else decides the tokens. They enter each piece's fingerprint."""
    content = {file.uri: fingerprint for file, fingerprint in zip(files, fingerprints, strict=True)}

    def identity(span: Span) -> list[object]:
        file = span.file
        option = reading.documents if file.format == "text" else reading.column
        if file.format in DELIMITED:
            option = f"{option}/{reading.quotes}"
            option += f"/{list(reading.header)}" * bool(reading.header)
        if file.binary and (option != "file" or file.compression or file.size > MAX_DOCUMENT_CHARS):
            option = "binary"  # It is one bad record. Its parts that happen to be UTF-8 are not documents.
        return [content[file.uri], file.size, file.format, file.compression, option, span.start, span.end]

    def piece(spans: list[Span]) -> Piece:
        fingerprint = storage.digest([identity(span) for span in spans], *rules)
        return Piece(tuple(spans), reading, fingerprint, tuple(content[span.file.uri] for span in spans))

    costly = reading.examples or reading.perturbation
    return list(map(piece, _groups(files, -(-PIECE_BYTES // _EXAMPLE_COST) if costly else PIECE_BYTES)))


def _groups(files: list[InputFile], piece_bytes: int) -> Iterator[list[Span]]:
    """Group neighbouring files. A path's hash decides where a group ends, so a new file changes only its own."""
    group: list[Span] = []
    group_cost = 0
    for file in files:
        large = file.size > piece_bytes
        cost = file.size + _FILE_OVERHEAD_BYTES
        if not large:
            group.append(Span(file, file.size))
            group_cost += cost
        ends_group = xxhash.xxh3_64_intdigest(file.inner_path.encode(errors="replace")) % piece_bytes < cost
        if group and (large or ends_group or group_cost > 4 * piece_bytes):
            yield group
            group, group_cost = [], 0
        if large:
            yield from ([span] for span in _split(file, piece_bytes))
    if group:
        yield group


def _split(file: InputFile, piece_bytes: int) -> Iterator[Span]:
    if file.compression is None and file.format in ("text", "jsonl", "conllu", "ids"):
        for start in range(0, file.size, piece_bytes):
            end = min(start + piece_bytes, file.size)
            yield Span(file, end - start, start, end)
    elif file.compression is None and file.format == "parquet":
        with opened(file) as raw:
            metadata = parquet_file(raw).metadata
        sizes = [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]
        total = max(1, sum(sizes))
        start = size = 0
        for end, group_size in enumerate(sizes, 1):
            size += group_size
            if size >= piece_bytes or end == len(sizes):
                yield Span(file, file.size * size // total, start, end)
                start, size = end, 0
    else:
        yield Span(file, file.size)


class RecordChunks:
    """Yields lists of values, with each value's file and line. `interpreter` gives a span's `interpret`."""

    def __init__(
        self,
        piece: Piece,
        interpreter: Callable[[Span], Callable[[Any], Any] | None],
        characters: Callable[[Any], int] = len,
        chunk_chars: int = 0,
    ) -> None:
        self._piece, self._interpreter, self._characters = piece, interpreter, characters
        self._chunk_chars = chunk_chars or _BATCH_CHARS
        self.lines = self.skipped = self.filtered = 0
        self.first_skipped: tuple[int, int, str] | None = None

    def __iter__(self) -> Iterator[tuple[list[Any], list[int], list[int]]]:
        values, files, lines, chars = [], [], [], 0
        for file, span in enumerate(self._piece.spans):
            reader = SpanReader(span, self._piece.reading, self._interpreter(span))
            for record in reader:
                if isinstance(record, BadRecord):
                    self.skipped += 1
                    self.first_skipped = self.first_skipped or (file, *record)
                    continue
                line, value = record
                values.append(value)
                files.append(file)
                lines.append(line)
                if (chars := chars + self._characters(value)) >= self._chunk_chars:
                    yield values, files, lines
                    values, files, lines, chars = [], [], [], 0
            self.lines = reader.lines
            self.filtered += reader.filtered
        if values:
            yield values, files, lines
