"""Stores each row as its spans of tokens, so that no worker holds an index. See docs/storage.md."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data.shards import blocks

FORMAT = 2
_RULES = 1
"""Part of the file's name. It must change whenever the same identity would give other rows."""
PIECE = np.dtype([("start", "<u8"), ("length", "<u4"), ("source", "<u2")])
_HEADER, _UNCHECKED_HEADER = (struct.pack("<8sQ", b"RAYAPPOR", version) for version in (FORMAT, 1))
_OFFSET = np.dtype("<u8")

Chunks = Iterator[tuple[np.ndarray, np.ndarray]]
"""Each chunk is an array of PIECE, and the number of pieces in each of its rows."""


@dataclass(frozen=True)
class RowFile:
    folder: str
    name: str
    offsets_at: int
    checked: bool
    """Whether it has checksums, as it has from format 2 on."""

    @classmethod
    def of(cls, folder: str, identity: object, rows: int, make: Callable[[], Chunks]) -> "RowFile":
        """Opens the file, and writes it first if it is missing or damaged."""
        name = file_name(identity, rows)
        with suppress(blocks.DamagedTokens):
            return cls.open(folder, name, rows)
        _write(storage.join(folder, name), make)
        return cls.open(folder, name, rows)

    @classmethod
    def open(cls, folder: str, name: str, rows: int) -> "RowFile":
        uri = storage.join(folder, name)
        if not storage.exists(uri):
            raise blocks.missing(uri)
        size = storage.file_size(uri)
        checked = blocks.read_unchecked(folder, [(name, 0, len(_HEADER))]) != [_UNCHECKED_HEADER]
        last = max(0, size // blocks.BLOCK_BYTES - 1) * blocks.CONTENT_BYTES if checked else size - 8
        pieces = int.from_bytes(cls(folder, name, 0, checked)._bytes(last, last + 8), "little")
        offsets_at = len(_HEADER) + PIECE.itemsize * pieces
        content = offsets_at + _OFFSET.itemsize * (rows + 1)
        if size != (blocks.stored_bytes(content) + blocks.BLOCK_BYTES if checked else content):
            raise blocks.damaged(uri, "it has the wrong size")
        return cls(folder, name, offsets_at, checked)

    def read(self, rows: range) -> list[np.ndarray]:
        if not rows:
            return []
        first, last = (self.offsets_at + _OFFSET.itemsize * row for row in (rows.start, rows.stop + 1))
        offsets = np.frombuffer(self._bytes(first, last), _OFFSET).tolist()
        start, end = (len(_HEADER) + PIECE.itemsize * offsets[side] for side in (0, -1))
        if offsets != sorted(set(offsets)) or end > self.offsets_at:
            raise blocks.damaged(storage.join(self.folder, self.name), "its rows are out of order")
        pieces = np.frombuffer(self._bytes(start, end), PIECE)
        return [pieces[low - offsets[0] : high - offsets[0]] for low, high in itertools.pairwise(offsets)]

    def _bytes(self, start: int, end: int) -> bytes:
        read = blocks.read_checked if self.checked else blocks.read_unchecked
        return read(self.folder, [(self.name, start, end)])[0]


def file_name(identity: object, rows: int) -> str:
    return f"{storage.digest(_RULES, identity, rows)}.order"


@storage.retrying
def _write(uri: str, make: Callable[[], Chunks]) -> None:
    counts = [np.zeros(1, np.uint32)]
    with storage.atomic_writer(uri) as file:
        writer = blocks.BlockWriter(file, uri.rpartition("/")[2])
        writer.write(_HEADER)
        for pieces, in_rows in make():
            writer.write(pieces.tobytes())
            counts.append(in_rows.astype(np.uint32))
        offsets = np.cumsum(np.concatenate(counts), dtype=_OFFSET)
        for part in (offsets, offsets[-1:]):  # The number of pieces again, in a block that is easy to find.
            writer.write(part.tobytes())
            writer.pad()
