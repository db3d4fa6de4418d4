"""Reads a `.bin` and `.idx` pair in place, and writes an `.idx`. See docs/megatron.md."""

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
_CHECK_BLOCK = 1 << 22
_SEARCH_BLOCK = 1 << 14


@dataclass(frozen=True)
class TokenFiles:
    prefix: str
    dtype: str
    sequences: int
    tokens: int

    @classmethod
    def open(cls, prefix: str) -> "TokenFiles":
        """Checks the pair's header and sizes, which reads only a few bytes."""
        index, index_size, size = f"{prefix}.idx", _size(f"{prefix}.idx"), _size(f"{prefix}.bin")
        head = storage.read_bytes(index, 0, _HEADER.size) if index_size else b""
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise UserError(f"{index} is no Megatron index: it does not begin with MMIDIDX.")
        if len(head) < _HEADER.size:
            raise UserError(f"{index} is truncated: it has {index_size} bytes, too few for a header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise UserError(f"{index} has version {version} and type {code}, not version 1 and type 1 to 8.")
        end = _HEADER.size + 12 * sequences + 8 * boundaries
        if index_size not in (end, end + sequences):  # Multimodal corpora add a byte for each sequence.
            problem = "truncated" if index_size < end else "damaged"
            raise UserError(f"{index} is {problem}: it has {index_size:,} bytes. Its header implies {end:,}.")
        if not boundaries or _number(index, end - 8, 8) != sequences:
            raise UserError(f"{index} is damaged: its last document does not end at its last sequence.")
        files = cls(prefix, _DTYPES[code], sequences, size // np.dtype(_DTYPES[code]).itemsize)
        last, expected = sequences - 1, 0
        if sequences:
            length = _number(index, _HEADER.size + 4 * last, 4)
            expected = int(files._offsets(last, sequences)[0]) + length * files._itemsize
        if size != expected:
            raise UserError(
                f"{prefix}.bin has {size:,} bytes, and its index describes {expected:,}. "
                "It is truncated, or belongs to another index."
            )
        return files

    def fingerprint(self) -> str:
        """Hashes samples of both files, since terabytes cannot be hashed at every start."""
        folder, _, name = self.prefix.rpartition("/")
        sizes = {"bin": self.tokens * self._itemsize, "idx": _HEADER.size + 12 * self.sequences}
        ranges = [
            (f"{name}.{suffix}", start, min(start + _SAMPLE_BYTES, size))
            for suffix, size in sizes.items()
            for start in np.linspace(0, max(0, size - _SAMPLE_BYTES), _SAMPLES, dtype=int).tolist()
        ]
        return xxhash.xxh3_128_hexdigest(b"".join(storage.read_ranges(folder, ranges)), seed=self.tokens)

    def lengths(self) -> np.ndarray:
        """Returns every sequence's length, having checked that the sequences lie back to back."""
        index, count, position = f"{self.prefix}.idx", self.sequences, 0
        lengths = np.frombuffer(storage.read_bytes(index, _HEADER.size, _HEADER.size + 4 * count), "<i4")
        for start in range(0, count, _CHECK_BLOCK):
            some = lengths[start : start + _CHECK_BLOCK]
            offsets = self._offsets(start, start + len(some))
            ends = position + np.cumsum(some, dtype=np.int64)
            if some.min() < 0 or not np.array_equal(offsets, (ends - some) * self._itemsize):
                raise UserError(f"{index} is damaged: its lengths and its offsets disagree.")
            position = ends[-1]
        return lengths

    def sequence_at(self, token: int) -> int:
        """Finds a token's sequence in few reads, by interpolating and bisecting with blocks of offsets."""
        byte, turn = token * self._itemsize, 0
        (low, low_byte), (high, high_byte) = (0, 0), (self.sequences, self.tokens * self._itemsize)
        while high - low > 1:
            share = 0.5 if (turn := turn + 1) % 3 == 0 else (byte - low_byte) / max(1, high_byte - low_byte)
            first = max(low + 1, low + int(share * (high - low)) - _SEARCH_BLOCK // 2)
            offsets = self._offsets(first, min(high, first + _SEARCH_BLOCK))
            if place := int(np.searchsorted(offsets, byte, "right")):
                low, low_byte = first + place - 1, int(offsets[place - 1])
            if place < len(offsets):
                high, high_byte = first + place, int(offsets[place])
        return low

    def read(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """Returns the tokens of the (start, end) spans, concatenated."""
        (folder, _, name), size = f"{self.prefix}.bin".rpartition("/"), self._itemsize
        ranges = [(name, start * size, end * size) for start, end in spans]
        content = b"".join(storage.read_through_cache(folder, ranges))
        if len(content) != size * sum(end - start for start, end in spans):
            raise UserError(f"{self.prefix}.bin has become shorter than its index says.")
        return np.frombuffer(content, self.dtype).astype(np.int64)

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def _offsets(self, start: int, end: int) -> np.ndarray:
        index, first = f"{self.prefix}.idx", _HEADER.size + 4 * self.sequences
        return np.frombuffer(storage.read_bytes(index, first + 8 * start, first + 8 * end), "<i8")


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def write_index(file: IO[bytes], dtype: np.dtype, lengths: np.ndarray, sequences: np.ndarray) -> None:
    """`lengths` has each sequence's number of tokens, and `sequences` each document's number of sequences."""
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
