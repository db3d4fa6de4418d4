"""Files in blocks that each end in a checksum, so that any range is checked by the request that reads it."""

import itertools
from collections.abc import Sequence
from typing import IO

import xxhash

from rayapp import storage
from rayapp.errors import Damaged

BLOCK_BYTES = 1024
CONTENT_BYTES = BLOCK_BYTES - 8

Range = tuple[str, int, int]
"""A file's name, a start and an end, in bytes of content."""


class DamagedTokens(Damaged):
    """A shard, a rows file or an order file is damaged or missing. These can be made again."""


def damaged(uri: str, cause: str) -> DamagedTokens:
    return DamagedTokens(uri, cause, "Restore it, or delete it and run again to have it rebuilt.")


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


def read_checked(folder: str, ranges: Sequence[Range]) -> list[bytes]:
    numbers = [range(start // CONTENT_BYTES, -(-end // CONTENT_BYTES)) for _, start, end in ranges]
    wanted: dict[str, set[int]] = {}
    for (name, _, _), own in zip(ranges, numbers, strict=True):
        wanted.setdefault(name, set()).update(own)
    runs = [(name, run) for name, own in wanted.items() for run in _consecutive(sorted(own))]
    places = [(name, run.start * BLOCK_BYTES, run.stop * BLOCK_BYTES) for name, run in runs]
    blocks: dict[str, dict[int, bytes]] = {name: {} for name in wanted}
    for (name, run), stored in zip(runs, read_unchecked(folder, places), strict=True):
        seed, found = _seed(name), blocks[name]
        for number, start in zip(run, itertools.count(0, BLOCK_BYTES)):
            found[number] = block = stored[start : start + CONTENT_BYTES]
            checksum = stored[start + CONTENT_BYTES : start + BLOCK_BYTES]
            if xxhash.xxh3_64_digest(block, seed + number) != checksum:
                cause = f"the block at byte {number * BLOCK_BYTES:,} fails its checksum"
                raise damaged(storage.join(folder, name), cause)
    return [
        b"".join(map(blocks[name].__getitem__, own))[start % CONTENT_BYTES :][: end - start]
        for (name, start, end), own in zip(ranges, numbers, strict=True)
    ]


def read_unchecked(folder: str, ranges: Sequence[Range]) -> list[bytes]:
    """Reads ranges as they are stored, without checksums. A range past the end of its file is damage."""
    try:
        contents = storage.read_ranges(folder, ranges)
    except FileNotFoundError:
        for uri in {storage.join(folder, name) for name, _, _ in ranges}:
            if not storage.exists(uri):
                raise missing(uri) from None
        raise
    for (name, start, end), content in zip(ranges, contents, strict=True):
        if len(content) != end - start:
            raise damaged(storage.join(folder, name), "it is cut short")
    return contents


def missing(uri: str) -> DamagedTokens:
    return DamagedTokens(uri, "", "Run the command again to have it rebuilt.")


def _seed(name: str) -> int:
    """The seed of a file's checksums. A block adds its number, so it is valid in no other place or file."""
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1


def _consecutive(numbers: list[int]) -> list[range]:
    starts = [place for place, number in enumerate(numbers) if not place or number != numbers[place - 1] + 1]
    return [range(numbers[a], numbers[b - 1] + 1) for a, b in itertools.pairwise([*starts, len(numbers)])]
