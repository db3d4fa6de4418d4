"""Rows as the pieces that make them, stored so that no worker holds an index. See docs/storage.md."""

import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data import shards

FORMAT = 1
PIECE = np.dtype([("start", "<u8"), ("length", "<u4"), ("source", "<u2")])
_HEADER = struct.pack("<8sQ", b"RAYAPPOR", FORMAT)
_OFFSET = np.dtype("<u8")

Chunks = Iterator[tuple[np.ndarray, np.ndarray]]
"""Pieces, and how many of them each row has."""


@dataclass(frozen=True)
class RowFile:
    folder: str
    name: str
    offsets_at: int

    @classmethod
    def of(cls, folder: str, identity: object, rows: int, make: Callable[[], Chunks]) -> "RowFile":
        """Made unless it is there and whole."""
        name = f"{storage.digest(FORMAT, identity, rows)}.order"
        uri = storage.join(folder, name)
        if not (storage.exists(uri) and _is_whole(uri, rows)):
            _write(uri, make)
        return cls(folder, name, storage.file_size(uri) - _OFFSET.itemsize * (rows + 1))

    def read(self, rows: range) -> list[np.ndarray]:
        if not rows:
            return []
        first, last = (self.offsets_at + _OFFSET.itemsize * row for row in (rows.start, rows.stop + 1))
        offsets = np.frombuffer(self._bytes(first, last), _OFFSET).tolist()
        start, end = (len(_HEADER) + PIECE.itemsize * offsets[side] for side in (0, -1))
        pieces = np.frombuffer(self._bytes(start, end), PIECE)
        return [pieces[low - offsets[0] : high - offsets[0]] for low, high in itertools.pairwise(offsets)]

    def _bytes(self, start: int, end: int) -> bytes:
        return shards.read_whole(self.folder, [(self.name, start, end)])[0]


def _is_whole(uri: str, rows: int) -> bool:
    pieces = int.from_bytes(storage.read_bytes(uri, -_OFFSET.itemsize), "little")
    return storage.file_size(uri) == len(_HEADER) + PIECE.itemsize * pieces + _OFFSET.itemsize * (rows + 1)


@storage.patient
def _write(uri: str, make: Callable[[], Chunks]) -> None:
    counts = [np.zeros(1, np.uint32)]
    with storage.atomic_writer(uri) as file:
        file.write(_HEADER)
        for pieces, in_rows in make():
            file.write(pieces.tobytes())
            counts.append(in_rows.astype(np.uint32))
        file.write(np.cumsum(np.concatenate(counts), dtype=_OFFSET).tobytes())
