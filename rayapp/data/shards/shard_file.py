"""The shard file: token ids, then a table of documents or examples, then a JSON footer. See docs/storage.md."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.shards import blocks

FORMAT = 3
UNCHECKED_TEXT_FORMAT = 1
_UNCHECKED_EXAMPLE_FORMAT = 2
DOCUMENT = np.dtype([("start", "<u8"), ("line", "<u8"), ("file", "<u4")])
_SIZES = [("first", "<u4"), ("second", "<u4"), ("needs", "<u4")]  # In tokens.
_FLAGS = [("dropped", "u1"), ("left_out", "u1")]
EXAMPLE = np.dtype([*DOCUMENT.descr, ("words", "<u4"), ("key", "<u8"), *_SIZES, *_FLAGS])
_TRAILER = struct.Struct("<QI8s")  # Footer bytes, format, magic.
_MAGIC = b"RAYAPPSH"
_CHECKSUM_BYTES = 8
_DIGEST_CHARS = 32


@dataclass(frozen=True)
class Footer:
    dtype: str
    tokens: int
    documents: int
    lines: int
    """The number of lines, if the shard is of a byte range of a file; otherwise 0."""
    skipped: int
    first_skipped: tuple[int, int, str] | None
    """File, line and cause."""
    backend: str
    examples: bool = False
    """Whether it holds examples. Then `tokens` counts 32-bit words, and `documents` examples."""
    notes: dict[str, int] = field(default_factory=dict)
    """What was noticed in the records, and in how many."""
    checksum: str = ""
    """The hash of the tokens and the table. Formats 1 and 2 have none."""

    @property
    def body_bytes(self) -> int:
        return body_bytes(self.tokens, self.documents, np.dtype(self.dtype), self.examples)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def new_id(*parts: object) -> str:
    """An id begins with the format, so that a reader can read a range without first asking the file."""
    return f"{FORMAT:02x}{storage.digest(*parts)}"


def has_checksums(name: str) -> bool:
    """Tell from the id or file name of a shard or of rows. Before format 3, an id was a digest alone."""
    return len(name.partition(".")[0]) > _DIGEST_CHARS


def shard_name(shard_id: str) -> str:
    return f"{shard_id}.shard"


class ShardWriter:
    """Writes a shard. Tokens go straight to the file, so memory does not grow with the piece."""

    def __init__(self, file: IO[bytes], name: str, dtype: np.dtype, examples: bool) -> None:
        self._file, self._name, self._dtype, self._examples = file, name, dtype, examples
        self._blocks = blocks.BlockWriter(file, name) if has_checksums(name) else None
        self._hash = xxhash.xxh3_64()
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
        self._write(content)
        self._tokens += len(content) // self._dtype.itemsize

    def finish(
        self, lines: int, skipped: int, first_skipped: tuple | None, backend: str, notes: dict[str, int]
    ) -> Footer:
        for table in self._tables:
            self._write(table.tobytes())
        if self._blocks:
            self._blocks.pad()
        counts = self._tokens, sum(map(len, self._tables)), lines, skipped
        checksum = self._hash.hexdigest() if self._blocks else ""
        footer = Footer(self._dtype.str, *counts, first_skipped, backend, self._examples, notes, checksum)
        self._file.write(_ending(footer, self._name))
        return footer

    def _write(self, content: bytes) -> None:
        self._hash.update(content)
        (self._blocks or self._file).write(content)


def _ending(footer: Footer, name: str) -> bytes:
    if has_checksums(name):
        encoded, version = json.dumps(vars(footer)).encode(), FORMAT
        encoded += _footer_checksum(encoded, name)
    else:
        later = "examples", "notes", "checksum"
        encoded = json.dumps({key: one for key, one in vars(footer).items() if key not in later}).encode()
        version = _UNCHECKED_EXAMPLE_FORMAT if footer.examples else UNCHECKED_TEXT_FORMAT
    return encoded + _TRAILER.pack(len(encoded), version, _MAGIC)


def _footer_checksum(encoded: bytes, name: str) -> bytes:
    return xxhash.xxh3_64_digest(name.encode() + encoded)


def body_bytes(tokens: int, documents: int, dtype: np.dtype, examples: bool) -> int:
    return tokens * dtype.itemsize + documents * (EXAMPLE if examples else DOCUMENT).itemsize


def file_bytes(footer: Footer, name: str) -> int:
    body = blocks.stored_bytes(footer.body_bytes) if has_checksums(name) else footer.body_bytes
    return body + len(_ending(footer, name))


def read_footer(uri: str) -> Footer:
    name = uri.rpartition("/")[2]
    tail = _read_tail(uri, 4096)
    if len(tail) < _TRAILER.size or not tail.endswith(_MAGIC):
        raise blocks.damaged(uri, "it does not end as a shard does")
    size, version, _ = _TRAILER.unpack(tail[-_TRAILER.size :])
    storage.require_format(version, FORMAT, uri)
    if size + _TRAILER.size > len(tail):
        tail = _read_tail(uri, min(size + _TRAILER.size, storage.file_size(uri)))
    encoded = tail[-size - _TRAILER.size : -_TRAILER.size]
    if has_checksums(name):
        encoded, checksum = encoded[:-_CHECKSUM_BYTES], encoded[-_CHECKSUM_BYTES:]
        if version != FORMAT or checksum != _footer_checksum(encoded, name):
            raise blocks.damaged(uri, "its footer fails its checksum")
    try:
        footer = Footer(**{"examples": version == _UNCHECKED_EXAMPLE_FORMAT} | json.loads(encoded))
        np.dtype(footer.dtype)
    except (ValueError, TypeError):
        raise blocks.damaged(uri, "its footer cannot be read") from None
    return footer


def _read_tail(uri: str, size: int) -> bytes:
    try:
        return storage.read_bytes(uri, start=-size)
    except FileNotFoundError:
        raise blocks.missing(uri) from None
    except OSError:
        if storage.file_size(uri):  # A store refuses any range of an empty file.
            raise
        return b""


def read_documents(uri: str, footer: Footer | None = None) -> np.ndarray:
    """A shard's table of documents or examples."""
    footer = footer or read_footer(uri)
    folder, _, name = uri.rpartition("/")
    start = footer.tokens * np.dtype(footer.dtype).itemsize
    (table,) = read_whole(folder, [(name, start, footer.body_bytes)])
    return np.frombuffer(table, EXAMPLE if footer.examples else DOCUMENT)


def read_whole(tokens_folder: str, ranges: Sequence[blocks.Range]) -> list[bytes]:
    """Read ranges of shards or rows files, in any format. Raises DamagedTokens."""
    checked = {name: has_checksums(name) for name in {name for name, _, _ in ranges}}
    contents = {
        kind: iter(read(tokens_folder, [one for one in ranges if checked[one[0]] == kind]))
        for kind, read in ((True, blocks.read_checked), (False, blocks.read_unchecked))
    }
    return [next(contents[checked[name]]) for name, _, _ in ranges]
