"""Content in blocks that each end in a checksum, so that any range is checked by the read that gets it."""

import itertools
from collections.abc import Callable, Sequence
from typing import IO

import xxhash

from rayapp.errors import Damaged

BLOCK_BYTES = 1024
CONTENT_BYTES = BLOCK_BYTES - 8

Range = tuple[str, int, int]
"""A file's name, a start and an end."""


class DamagedBlock(Damaged):
    """Its `uri` is the name that the range gave."""


class BlockWriter:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._seed, self._rest = file, _seed(name), b""

    def write(self, content: bytes) -> None:
        view = memoryview(self._rest + content)
        whole = len(view) - len(view) % CONTENT_BYTES
        parts: list[bytes | memoryview] = []
        for start in range(0, whole, CONTENT_BYTES):
            block = view[start : start + CONTENT_BYTES]
            parts += block, xxhash.xxh3_64_digest(block, self._seed)
            self._seed += 1
        self._file.write(b"".join(parts))
        self._rest = bytes(view[whole:])

    def pad(self) -> None:
        """Completes the last block with zeros, so that a reader need not know where the content ends."""
        self.write(bytes(-len(self._rest) % CONTENT_BYTES))


def stored_bytes(content_bytes: int) -> int:
    return -(-content_bytes // CONTENT_BYTES) * BLOCK_BYTES


def read_blocks(ranges: Sequence[Range], read_stored: Callable[[list[Range]], list[bytes]]) -> list[bytes]:
    """`ranges` count bytes of content. `read_stored` reads ranges of the files as they are stored."""
    numbers = [range(start // CONTENT_BYTES, -(-end // CONTENT_BYTES)) for _, start, end in ranges]
    wanted: dict[str, set[int]] = {}
    for (name, _, _), own in zip(ranges, numbers, strict=True):
        wanted.setdefault(name, set()).update(own)
    runs = [(name, run) for name, own in wanted.items() for run in _consecutive(sorted(own))]
    places = [(name, run.start * BLOCK_BYTES, run.stop * BLOCK_BYTES) for name, run in runs]
    blocks: dict[str, dict[int, bytes]] = {name: {} for name in wanted}
    for (name, run), stored in zip(runs, read_stored(places), strict=True):
        seed, found = _seed(name), blocks[name]
        for number, start in zip(run, itertools.count(0, BLOCK_BYTES)):
            found[number] = block = stored[start : start + CONTENT_BYTES]
            checksum = stored[start + CONTENT_BYTES : start + BLOCK_BYTES]
            if xxhash.xxh3_64_digest(block, seed + number) != checksum:
                raise DamagedBlock(name, f"the block at byte {number * BLOCK_BYTES:,} fails its checksum")
    return [
        b"".join(map(blocks[name].__getitem__, own))[start % CONTENT_BYTES :][: end - start]
        for (name, start, end), own in zip(ranges, numbers, strict=True)
    ]


def _seed(name: str) -> int:
    """The seed of a file's checksums. A block adds its number, so it is valid in no other place or file."""
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1


def _consecutive(numbers: list[int]) -> list[range]:
    starts = [place for place, number in enumerate(numbers) if not place or number != numbers[place - 1] + 1]
    return [range(numbers[a], numbers[b - 1] + 1) for a, b in itertools.pairwise([*starts, len(numbers)])]
