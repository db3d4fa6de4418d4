"""A node's copies of files in a store, in chunks, so that a small read takes no request. See docs/scale.md.

A chunk's file holds a header and the chunk, in checked blocks. Its modification time is when the store last
confirmed its version. That tells a run both which chunks it may trust, and which it may evict.
"""

import logging
import os
import struct
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rayapp.errors import Damaged, brief
from rayapp.storage.cache_space import LOCK_SECONDS, CacheSpace, NoRoom
from rayapp.storage.checked_blocks import BlockWriter, DamagedBlock, Range, read_blocks, stored_bytes
from rayapp.storage.files import VERSION_KEYS, file_info, read_bytes, read_ranges
from rayapp.storage.paths import cache_folder, digest, is_local, join

Result = TypeVar("Result")
Spans = list[tuple[int, int]]

FORMAT = 1
CHUNK_BYTES = 16 << 20
# After this much, a read takes its other ranges from the store, so that no step waits for a whole corpus.
_DOWNLOAD_BYTES_PER_READ = 512 << 20
_THREADS = 8
_PAUSE_SECONDS = 300
_HEADER = struct.Struct("<Q32sQ")  # Format, the file's version, the chunk's bytes.

_log = logging.getLogger(__name__)
_reading: ContextVar["_Read | None"] = ContextVar("reading", default=None)
# These two are kept by the process, since each Ray Data task gets a new copy of the cache.
_paused_until: dict["ChunkCache", float] = {}
_waited_in_vain: set["_Chunk"] = set()


@dataclass(frozen=True)
class ChunkCache:
    space: CacheSpace
    fills: bool = True
    """If not, it only serves the chunks that it has."""

    @classmethod
    def open(cls, bound: int | None) -> "ChunkCache | None":
        """Call it on the node that reads, when a run starts. Returns None if the disk cannot be used."""
        folder = Path(cache_folder(), "chunks")
        try:
            return cls(CacheSpace.open(folder, bound, time.time()))
        except OSError as error:
            _warn(folder, error)
            return None

    def serve(self, read: Callable[[], Result]) -> Result:
        """Calls `read`, whose calls of `read_through_cache` use this cache."""
        token = _reading.set(reading := _Read(self))
        try:
            return read()
        except Damaged as error:  # Perhaps it was damaged only on its way here, or has been rebuilt since.
            for chunk in reading.chunks:
                if chunk.uri == error.uri:
                    with suppress(OSError):
                        self.space.path(chunk.name).unlink()
        finally:
            _reading.reset(token)
        return read()


def read_through_cache(folder: str, ranges: Sequence[Range]) -> list[bytes]:
    """Like `read_ranges`, which it is outside `ChunkCache.serve`."""
    reading = _reading.get()
    return reading.ranges(folder, ranges) if reading and not is_local(folder) else read_ranges(folder, ranges)


class _Chunk(NamedTuple):
    uri: str
    start: int

    @property
    def name(self) -> str:
        return digest(os.environ.get("AWS_ENDPOINT_URL"), self.uri, self.start, CHUNK_BYTES)


class _Copy(NamedTuple):
    version: bytes
    confirmed: float
    contents: list[bytes]


class _StoreError(Exception):
    """Carries the store's error past the handler of the disk's."""


class _Read:
    """One call of `ChunkCache.serve`."""

    def __init__(self, cache: ChunkCache) -> None:
        self._cache, self._space = cache, cache.space
        self._downloads: list[int] = []
        self._deadline = time.monotonic() + LOCK_SECONDS
        self.chunks: set[_Chunk] = set()

    def ranges(self, folder: str, ranges: Sequence[Range]) -> list[bytes]:
        parts = [_cut_at_chunks(*one) for one in ranges]
        by_chunk: dict[tuple[str, int], list[Range]] = defaultdict(list)
        for own in parts:
            for part in own:
                by_chunk[part[0], part[1] - part[1] % CHUNK_BYTES].append(part)
        wanted = {_Chunk(join(folder, name), start): own for (name, start), own in by_chunk.items()}
        found: dict[Range, bytes] = {}
        for chunk, contents in self._contents(wanted).items():
            found.update(zip(wanted[chunk], contents, strict=True))
        rest = [part for own in parts for part in own if part not in found]
        found.update(zip(rest, read_ranges(folder, rest), strict=True))
        return [b"".join(map(found.__getitem__, own)) for own in parts]

    def _contents(self, wanted: dict[_Chunk, list[Range]]) -> dict[_Chunk, list[bytes]]:
        """Of the chunks that the cache has, or gets now."""
        self.chunks.update(wanted)
        found, others = {}, {}
        for chunk, own in sorted(wanted.items(), key=lambda item: -len(item[1])):
            spans = [(start - chunk.start, end - chunk.start) for _, start, end in own]
            copy = self._copy(chunk, spans)
            if copy and self._is_confirmed(copy):
                found[chunk] = copy.contents
            elif copy or self._may_download():
                others[chunk] = spans
        try:
            with ThreadPoolExecutor(_THREADS) as pool:
                fetched = zip(others, pool.map(self._fetch, others, others.values()), strict=True)
                return found | {chunk: contents for chunk, contents in fetched if contents}
        except _StoreError as error:
            cause = error.args[0]
        raise cause

    def _fetch(self, chunk: _Chunk, spans: Spans) -> list[bytes] | None:
        """Confirms or downloads a chunk, unless another process did while this one waited for the lock."""
        try:
            if not (self._may_download() or self._space.path(chunk.name).exists()):
                return None
            with ExitStack() as held:
                seconds = 0 if chunk in _waited_in_vain else max(0, self._deadline - time.monotonic())
                try:
                    held.enter_context(self._space.lock_file(chunk.name, seconds))
                except TimeoutError:
                    _waited_in_vain.add(chunk)
                    return None
                copy = self._copy(chunk, spans)
                if not (copy and self._is_confirmed(copy)):
                    copy = self._renew(chunk, spans, copy)
                return copy.contents if copy else None
        except FileNotFoundError:  # Another run evicted it meanwhile.
            pass
        except (NoRoom, OSError) as error:
            first = self._cache not in _paused_until
            _paused_until[self._cache] = time.monotonic() + _PAUSE_SECONDS
            if first and isinstance(error, OSError):
                _warn(self._space.folder, error)
        return None

    def _renew(self, chunk: _Chunk, spans: Spans, copy: _Copy | None) -> _Copy | None:
        path, asked = self._space.path(chunk.name), time.time()
        info = _from_store(file_info, chunk.uri)
        version, size = _version(info), min(CHUNK_BYTES, (info["size"] or 0) - chunk.start)
        if copy and copy.version == version:
            os.utime(path, (asked, asked))
            return copy
        path.unlink(missing_ok=True)
        if size <= 0 or not self._may_download():
            return None
        self._downloads.append(size)
        with self._space.writer(chunk.name, stored_bytes(_HEADER.size + size), asked) as file:
            content = _from_store(read_bytes, chunk.uri, chunk.start, chunk.start + size)
            if len(content) != size:
                raise OSError(f"{chunk.uri} changed while it was copied")
            writer = BlockWriter(file, chunk.name)
            writer.write(_HEADER.pack(FORMAT, version, size))
            for start in range(0, size, 1 << 20):
                writer.write(content[start : start + (1 << 20)])
            writer.pad()
        if not (copy := self._copy(chunk, spans)):
            raise OSError("a file that was just written cannot be read")
        return copy

    def _copy(self, chunk: _Chunk, spans: Spans) -> _Copy | None:
        """None if it is absent or damaged."""
        name = chunk.name
        with suppress(OSError, DamagedBlock), self._space.path(name).open("rb", buffering=0) as file:

            def read(places: list[Range]) -> list[bytes]:
                return [os.pread(file.fileno(), end - start, start) for _, start, end in places]

            format, version, size = _HEADER.unpack(*read_blocks([(name, 0, _HEADER.size)], read))
            if format == FORMAT:
                inside = [(name, _HEADER.size + min(a, size), _HEADER.size + min(b, size)) for a, b in spans]
                return _Copy(version, os.fstat(file.fileno()).st_mtime, read_blocks(inside, read))
        return None

    def _is_confirmed(self, copy: _Copy) -> bool:
        return self._space.since <= copy.confirmed <= time.time()  # The clock may have been set back.

    def _may_download(self) -> bool:
        paused = time.monotonic() < _paused_until.get(self._cache, 0)
        return self._cache.fills and not paused and sum(self._downloads) < _DOWNLOAD_BYTES_PER_READ


def _cut_at_chunks(name: str, start: int, end: int) -> list[Range]:
    firsts = range(start - start % CHUNK_BYTES, end, CHUNK_BYTES) if start < end else ()
    return [(name, max(start, first), min(end, first + CHUNK_BYTES)) for first in firsts]


def _version(info: dict[str, Any]) -> bytes:
    """If a store tells no version, no later run trusts the copy."""
    # With the time, as a file that is replaced and then restored has its first ETag again.
    tags = [str(info[key]) for key in (*VERSION_KEYS, "LastModified") if info.get(key)]
    return digest(info["size"], tags or uuid.uuid4().hex).encode()


def _from_store(request: Callable[..., Result], *arguments: object) -> Result:
    try:
        return request(*arguments)
    except OSError as error:
        raise _StoreError(error) from None


def _warn(folder: Path, error: OSError) -> None:
    _log.warning(
        f"Tokens cannot be cached in {folder} ({brief(error)}), so they are read from the store row by row. "
        "Set XDG_CACHE_HOME to a folder with room, or cluster.cache_gb to 0."
    )
