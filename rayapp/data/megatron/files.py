"""A `.bin` and `.idx` pair, read where it lies. See docs/megatron.md."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import xxhash

from rayapp import storage
from rayapp.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, boundaries.
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = dict(enumerate(["|u1", "|i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_CHECKED_AT_ONCE = 1 << 22
_SEARCHED_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class TokenFiles:
    prefix: str
    dtype: str
    sequences: int
    tokens: int

    @classmethod
    def open(cls, prefix: str) -> "TokenFiles":
        """Reads a few bytes, whatever their size."""
        index, index_size, size = f"{prefix}.idx", _size(f"{prefix}.idx"), _size(f"{prefix}.bin")
        head = storage.read_bytes(index, 0, _HEADER.size) if index_size else b""
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise UserError(f"{index} is no Megatron index: it does not begin with MMIDIDX.")
        if len(head) < _HEADER.size:
            raise UserError(f"{index} is truncated: it has {index_size} bytes, too few for a header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise UserError(
                f"{index} has version {version} and type {code}. Version 1 with types 1 to 8 is known."
            )
        end = _HEADER.size + 12 * sequences + 8 * boundaries
        if index_size not in (end, end + sequences):  # Multimodal corpora add a byte for each sequence.
            fault = "truncated" if index_size < end else "damaged"
            raise UserError(
                f"{index} is {fault}: it has {index_size:,} bytes, and its header implies {end:,}."
            )
        if not boundaries or _number(index, end - 8, 8) != sequences:
            raise UserError(f"{index} is damaged: its last document does not end at its last sequence.")
        files = cls(prefix, _DTYPES[code], sequences, size // np.dtype(_DTYPES[code]).itemsize)
        last = sequences - 1
        length = _number(index, _HEADER.size + 4 * last, 4) if sequences else 0
        if size != (
            expected := int(files._offsets(last, sequences)[0]) + length * files._itemsize if sequences else 0
        ):
            raise UserError(
                f"{prefix}.bin has {size:,} bytes, and its index describes {expected:,}. "
                "It is truncated, or belongs to another index."
            )
        return files

    def fingerprint(self) -> str:
        """Of samples, since terabytes cannot be hashed at every start."""
        folder, _, name = self.prefix.rpartition("/")
        sizes = {"bin": self.tokens * self._itemsize, "idx": _HEADER.size + 12 * self.sequences}
        starts = {
            end: np.linspace(0, max(0, size - _SAMPLE_BYTES), _SAMPLES, dtype=int)
            for end, size in sizes.items()
        }
        ranges = [
            (f"{name}.{end}", start, min(start + _SAMPLE_BYTES, sizes[end]))
            for end in sizes
            for start in starts[end].tolist()
        ]
        return xxhash.xxh3_128_hexdigest(b"".join(storage.read_ranges(folder, ranges)), seed=self.tokens)

    def lengths(self) -> np.ndarray:
        """Of every sequence. They must lie back to back."""
        index, count = f"{self.prefix}.idx", self.sequences
        lengths, position = (
            np.frombuffer(storage.read_bytes(index, _HEADER.size, _HEADER.size + 4 * count), "<i4"),
            0,
        )
        for start in range(0, count, _CHECKED_AT_ONCE):
            some = lengths[start : start + _CHECKED_AT_ONCE]
            offsets = self._offsets(start, start + len(some))
            ends = position + np.cumsum(some, dtype=np.int64)
            if some.min() < 0 or not np.array_equal(offsets, (ends - some) * self._itemsize):
                raise UserError(f"{index} is damaged: its lengths and its offsets disagree.")
            position = ends[-1]
        return lengths

    def sequence_at(self, token: int) -> int:
        """By turns it interpolates and halves, with a block at a time, since a store is slow to answer."""
        byte, turn = token * self._itemsize, 0
        (low, low_byte), (high, high_byte) = (0, 0), (self.sequences, self.tokens * self._itemsize)
        while high - low > 1:
            share = 0.5 if (turn := turn + 1) % 3 == 0 else (byte - low_byte) / max(1, high_byte - low_byte)
            first = max(low + 1, low + int(share * (high - low)) - _SEARCHED_AT_ONCE // 2)
            offsets = self._offsets(first, min(high, first + _SEARCHED_AT_ONCE))
            if place := int(np.searchsorted(offsets, byte, "right")):
                low, low_byte = first + place - 1, int(offsets[place - 1])
            if place < len(offsets):
                high, high_byte = first + place, int(offsets[place])
        return low

    def read(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """The tokens from each start to its end, one span after another."""
        (folder, _, name), size = f"{self.prefix}.bin".rpartition("/"), self._itemsize
        content = b"".join(storage.read_ranges(folder, [(name, a * size, b * size) for a, b in spans]))
        if len(content) != size * sum(end - start for start, end in spans):
            raise UserError(f"{self.prefix}.bin has become shorter than its index says.")
        return np.frombuffer(content, self.dtype).astype(np.int64)

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def _offsets(self, start: int, end: int) -> np.ndarray:
        first = _HEADER.size + 4 * self.sequences
        return np.frombuffer(
            storage.read_bytes(f"{self.prefix}.idx", first + 8 * start, first + 8 * end), "<i8"
        )


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def write_index(file: IO[bytes], dtype: np.dtype, lengths: np.ndarray, sequences: np.ndarray) -> None:
    """`sequences` has the number of them in each document."""
    code = next(code for code, name in _DTYPES.items() if name == dtype.str)
    file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(sequences) + 1))
    file.write(lengths.astype("<i4").tobytes())
    file.write(((np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize).tobytes())
    file.write(bytes(8) + np.cumsum(sequences, dtype="<i8").tobytes())


def _size(uri: str) -> int:
    if not storage.exists(uri):
        raise UserError(f"{uri} is missing. Megatron's tokens are a .bin file and an .idx file of one name.")
    return storage.file_size(uri)


def _number(uri: str, start: int, size: int) -> int:
    return int.from_bytes(storage.read_bytes(uri, start, start + size), "little", signed=True)
