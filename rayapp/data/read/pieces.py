"""Cut input into units of work by the data alone, so that every cluster makes the same shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from rayapp import storage
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import MAX_DOCUMENT_CHARS
from rayapp.data.read.records import Reading, Span, row_group_sizes

PIECE_BYTES = 32 << 20
# A byte of a conversation is this much more work than a byte of text.
_EXAMPLE_COST = 8
# Opening a file costs about as much as reading this many bytes of it.
_FILE_OVERHEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Piece:
    spans: tuple[Span, ...]
    reading: Reading
    fingerprint: str
    contents: tuple[str, ...] = ()
    """The fingerprint of each span's file."""

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def cut_into_pieces(
    files: list[InputFile], fingerprints: list[str], reading: Reading, rules: Sequence[object] = ()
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

    costly = reading.shaping or reading.perturbation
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
        sizes = row_group_sizes(file)
        total = max(1, sum(sizes))
        start = size = 0
        for end, group_size in enumerate(sizes, 1):
            size += group_size
            if size >= piece_bytes or end == len(sizes):
                yield Span(file, file.size * size // total, start, end)
                start, size = end, 0
    else:
        yield Span(file, file.size)
