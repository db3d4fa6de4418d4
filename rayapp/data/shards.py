"""The shard file: token ids, then a table of documents or examples, then a JSON footer. See docs/storage.md."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from rayapp import storage
from rayapp.errors import UserError

FORMAT = 1
"""Of a shard of text."""
EXAMPLE_FORMAT = 2
DOCUMENT = np.dtype([("start", "<u8"), ("line", "<u8"), ("file", "<u4")])
EXAMPLE = np.dtype(
    [
        *DOCUMENT.descr,
        ("words", "<u4"),
        ("key", "<u8"),
        ("first", "<u4"),
        ("second", "<u4"),
        ("needs", "<u4"),
        ("dropped", "u1"),
        ("remarks", "u1"),
    ]
)
_TRAILER = struct.Struct("<QI8s")  # Footer bytes, format, magic.
_MAGIC = b"RAYAPPSH"


@dataclass(frozen=True)
class Footer:
    dtype: str
    tokens: int
    documents: int
    lines: int
    """Of a byte range of a file; otherwise 0."""
    skipped: int
    first_skipped: tuple[int, int, str] | None
    """File, line and cause."""
    backend: str
    examples: bool = False
    """If so, `tokens` counts 32-bit words, and `documents` examples."""


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_name(shard_id: str) -> str:
    return f"{shard_id}.shard"


class ShardWriter:
    """Tokens go straight to the file, so memory does not grow with the piece."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, examples: bool) -> None:
        self._file, self._dtype, self._examples = file, dtype, examples
        self._tables: list[np.ndarray] = []
        self._tokens = 0

    def add(self, ids: np.ndarray, lengths: np.ndarray, files: list[int], lines: list[int]) -> None:
        table = np.empty(len(lengths), DOCUMENT)
        table["start"] = np.cumsum(lengths) - lengths
        table["file"], table["line"] = files, lines
        self.append(ids.astype(self._dtype, copy=False).tobytes(), table)

    def append(self, content: bytes, table: np.ndarray) -> None:
        """The table's starts count from the beginning of the content."""
        table["start"] += self._tokens
        self._tables.append(table)
        self._file.write(content)
        self._tokens += len(content) // self._dtype.itemsize

    def finish(
        self, lines: int, skipped: int, first_skipped: tuple[int, int, str] | None, backend: str
    ) -> Footer:
        for table in self._tables:
            self._file.write(table.tobytes())
        documents = sum(map(len, self._tables))
        footer = Footer(
            self._dtype.str, self._tokens, documents, lines, skipped, first_skipped, backend, self._examples
        )
        self._file.write(_ending(footer))
        return footer


def _ending(footer: Footer) -> bytes:
    encoded = json.dumps({key: one for key, one in vars(footer).items() if key != "examples"}).encode()
    return encoded + _TRAILER.pack(len(encoded), EXAMPLE_FORMAT if footer.examples else FORMAT, _MAGIC)


def body_bytes(tokens: int, documents: int, dtype: np.dtype, examples: bool) -> int:
    return tokens * dtype.itemsize + documents * (EXAMPLE if examples else DOCUMENT).itemsize


def file_bytes(footer: Footer) -> int:
    return body_bytes(footer.tokens, footer.documents, np.dtype(footer.dtype), footer.examples) + len(
        _ending(footer)
    )


@contextmanager
def shard_writer(uri: str, dtype: np.dtype, examples: bool = False) -> Iterator[ShardWriter]:
    with storage.atomic_writer(uri) as file:
        yield ShardWriter(file, dtype, examples)


def read_footer(uri: str) -> Footer:
    tail = storage.read_bytes(uri, start=-4096)
    if len(tail) < _TRAILER.size or not tail.endswith(_MAGIC):
        raise damaged(uri)
    size, version, _ = _TRAILER.unpack(tail[-_TRAILER.size :])
    storage.require_format(version, EXAMPLE_FORMAT, uri)
    if size + _TRAILER.size > len(tail):
        tail = storage.read_bytes(uri, start=-size - _TRAILER.size)
    return Footer(
        **json.loads(tail[-size - _TRAILER.size : -_TRAILER.size]), examples=version == EXAMPLE_FORMAT
    )


def read_documents(uri: str) -> np.ndarray:
    footer = read_footer(uri)
    start = footer.tokens * np.dtype(footer.dtype).itemsize
    entry = EXAMPLE if footer.examples else DOCUMENT
    folder, _, name = uri.rpartition("/")
    (table,) = read_whole(folder, [(name, start, start + footer.documents * entry.itemsize)])
    return np.frombuffer(table, entry)


def read_whole(tokens_folder: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """(File name, start, end) slices, none of which may be short."""
    contents = storage.read_ranges(tokens_folder, ranges)
    for (name, start, end), content in zip(ranges, contents, strict=True):
        if len(content) != end - start:
            raise damaged(storage.join(tokens_folder, name))
    return contents


def damaged(uri: str) -> UserError:
    return UserError(f"The shard {uri} is damaged. Delete it and run again to have it rebuilt.")
