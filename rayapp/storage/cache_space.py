"""Keeps a folder that several processes fill within a bound."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

LOCK_SECONDS = 20
"""A process that holds a lock for longer may be frozen, and the others go on without it."""
_LOCKS = 1024
_MOST_SPARE_BYTES = 10 << 30


class NoRoom(Exception):
    """The folder is at its bound, and all its files are in use."""


@dataclass(frozen=True)
class CacheSpace:
    folder: Path
    bound: int
    since: float
    """Files with a later modification time are in use, and are never evicted. So a run does not evict its own."""

    @classmethod
    def open(cls, folder: Path, bound: int | None, since: float) -> "CacheSpace":
        """Without a bound, it is half of what the disk would have free if the folder were empty."""
        space = cls(folder, bound or 0, since)
        with space._lock("space"):
            if bound is None:
                used = sum(size for _, size, _ in space._files())
                space = replace(space, bound=(used + shutil.disk_usage(folder).free) // 2)
            space._record(space._evict(0))
        return space

    def path(self, name: str) -> Path:
        return self.folder / "files" / name

    def lock_file(self, name: str, seconds: float) -> AbstractContextManager[Any]:
        """`name` is a hash. Files share a fixed set of locks, as deleting a lock is not safe. Raises TimeoutError."""
        return self._lock(str(int(name, 16) % _LOCKS), seconds)

    @contextmanager
    def writer(self, name: str, size: int, modified: float) -> Iterator[IO[bytes]]:
        """A file that counts from now on, and appears whole or not at all. The caller holds its lock."""
        partial = self.path(f"{name}.partial")
        try:
            with self._lock("space"):
                used = self._recorded()
                if used is None or used + size > self._limit(used):
                    self._record(used := self._evict(size))
                    if used + size > self._limit(used):
                        raise NoRoom
                self._record(used + size)
                with partial.open("wb") as file:
                    file.truncate(size)
            with partial.open("r+b") as file:
                yield file
            os.utime(partial, (modified, modified))
            with self._lock("space"):  # A listing could miss a file that is being renamed.
                partial.replace(self.path(name))
        finally:
            partial.unlink(missing_ok=True)

    def _limit(self, used: int) -> int:
        """The bound, or less if the disk is nearly full: logs and the exported model need it too."""
        disk = shutil.disk_usage(self.folder)
        return min(self.bound, used + disk.free - min(disk.total // 20, _MOST_SPARE_BYTES))

    def _evict(self, needed: int) -> int:
        """Makes room if it can, from the oldest file on. Returns the bytes that remain."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        if used + needed > (limit := self._limit(used)):
            for modified, size, path in files:
                # A tenth more than is needed, so that the folder is seldom listed.
                if modified >= self.since or used + needed <= 0.9 * limit:
                    break
                Path(path).unlink(missing_ok=True)
                used -= size
        return used

    def _files(self) -> Iterator[tuple[float, int, str]]:
        with os.scandir(self.folder / "files") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.stat().st_mtime, entry.stat().st_size, entry.path

    def _recorded(self) -> int | None:
        """At least the files' bytes, since only additions are recorded between listings."""
        try:
            return int((self.folder / "bytes").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def _record(self, used: int) -> None:
        (self.folder / "bytes").write_text(str(used))

    def _lock(self, name: str, seconds: float = LOCK_SECONDS) -> AbstractContextManager[Any]:
        from filelock import FileLock

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Each time, as a user may delete it.
        for inner in ("files", "locks"):
            (self.folder / inner).mkdir(exist_ok=True)
        return FileLock(self.folder / "locks" / name, timeout=seconds)
