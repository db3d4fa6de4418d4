"""The shard file: token ids, then a table of documents, then a JSON footer. See docs/storage.md."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from rayapp import storage
from rayapp.errors import UserError

FORMAT = 1
DOCUMENT = np.dtype([("start", "<u8"), ("line", "<u8"), ("file", "<u4")])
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


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_name(shard_id: str) -> str:
    return f"{shard_id}.shard"


class ShardWriter:
    """Tokens go straight to the file, so memory does not grow with the piece."""

    def __init__(self, file: IO[bytes], dtype: np.dtype) -> None:
        self._file, self._dtype = file, dtype
        self._tables: list[np.ndarray] = []
        self._tokens = 0

    def add(self, ids: np.ndarray, lengths: np.ndarray, files: list[int], lines: list[int]) -> None:
        table = np.empty(len(lengths), DOCUMENT)
        table["start"] = self._tokens + np.cumsum(lengths) - lengths
        table["file"], table["line"] = files, lines
        self._tables.append(table)
        self._file.write(ids.astype(self._dtype, copy=False).tobytes())
        self._tokens += len(ids)

    def finish(
        self, lines: int, skipped: int, first_skipped: tuple[int, int, str] | None, backend: str
    ) -> Footer:
        for table in self._tables:
            self._file.write(table.tobytes())
        documents = sum(map(len, self._tables))
        footer = Footer(self._dtype.str, self._tokens, documents, lines, skipped, first_skipped, backend)
        self._file.write(_ending(footer))
        return footer


def _ending(footer: Footer) -> bytes:
    encoded = json.dumps(vars(footer)).encode()
    return encoded + _TRAILER.pack(len(encoded), FORMAT, _MAGIC)


def body_bytes(tokens: int, documents: int, dtype: np.dtype) -> int:
    return tokens * dtype.itemsize + documents * DOCUMENT.itemsize


def file_bytes(footer: Footer) -> int:
    return body_bytes(footer.tokens, footer.documents, np.dtype(footer.dtype)) + len(_ending(footer))


@contextmanager
def shard_writer(uri: str, dtype: np.dtype) -> Iterator[ShardWriter]:
    with storage.atomic_writer(uri) as file:
        yield ShardWriter(file, dtype)


def read_footer(uri: str) -> Footer:
    tail = storage.read_bytes(uri, start=-4096)
    if len(tail) < _TRAILER.size or not tail.endswith(_MAGIC):
        raise damaged(uri)
    size, version, _ = _TRAILER.unpack(tail[-_TRAILER.size :])
    storage.require_format(version, FORMAT, uri)
    if size + _TRAILER.size > len(tail):
        tail = storage.read_bytes(uri, start=-size - _TRAILER.size)
    return Footer(**json.loads(tail[-size - _TRAILER.size : -_TRAILER.size]))


def read_documents(uri: str) -> np.ndarray:
    footer = read_footer(uri)
    start = footer.tokens * np.dtype(footer.dtype).itemsize
    return np.frombuffer(
        storage.read_bytes(uri, start, start + footer.documents * DOCUMENT.itemsize), DOCUMENT
    )


def damaged(uri: str) -> UserError:
    return UserError(f"The shard {uri} is damaged. Delete it and run again to have it rebuilt.")
