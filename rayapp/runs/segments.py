"""The saved metrics: a segment for each checkpoint, checked, with metrics.jsonl as a second copy."""

import functools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.runs.folder import RunFolder

FORMAT = 2
MERGED = "metrics.jsonl"
_LINES, _CHECKSUM, _LOST = ".jsonl", ".json", ".lost"
_AT_ONCE = 32


class Segment(NamedTuple):
    first: int
    """Its first step."""
    lines: list[bytes]
    fault: Damaged | None = None
    """If its files are not as they should be."""
    has_checksum: bool = True

    @property
    def content(self) -> bytes:
        return b"".join(self.lines)


class _Stored(NamedTuple):
    content: bytes | None
    stated: dict[str, Any] | None
    """Its steps and checksum."""
    fault: Damaged | None = None
    """Of the file that states them."""


def write_segment(run: RunFolder, first: int, content: bytes) -> None:
    storage.write_bytes(_uri(run, first, _LINES), content)
    stated = {"format": FORMAT, "steps": content.count(b"\n"), "xxh3_64": xxhash.xxh3_64_hexdigest(content)}
    storage.write_checked_json(_uri(run, first, _CHECKSUM), stated)


def remove_segments(run: RunFolder, after: int) -> None:
    for first, ending in _files(run):  # A checksum goes before its lines.
        if first > after:
            storage.remove(_uri(run, first, ending))


def mark_lost(run: RunFolder, first: int) -> None:
    storage.write_bytes(_uri(run, first, _LOST), b"")


def step_of(line: bytes) -> int | None:
    """None unless it is the JSON record of a step."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
            return record["step"]
    return None


class Segments:
    """Reading writes nothing."""

    def __init__(self, run: RunFolder) -> None:
        self._run, files = run, _files(run)
        self._firsts = sorted({first for first, _ in files})
        self.lost = {first for first, ending in files if ending == _LOST}
        """The first steps of those that the user has given up."""

    @property
    def count(self) -> int:
        return len(self._firsts)

    @property
    def never_kept(self) -> bool:
        """As of a checkpoint that was copied elsewhere on its own."""
        return not self._firsts and not storage.exists(self._run.path(MERGED))

    def until(self, taken: int | None) -> Iterator[Segment]:
        """Each step up to `taken` once, or else those of all segments. Raises Damaged if no copy is intact."""
        if self.never_kept:
            return
        step = 1
        for first, stored in self._read([one for one in self._firsts if taken is None or one <= taken]):
            if first < step:  # Within a segment that was rebuilt from metrics.jsonl.
                continue
            if first > step and step not in self.lost:
                yield self._rebuilt(step, first - step)
            step = first
            if first in self.lost:
                continue
            segment = self._chosen(first, stored)
            if taken is not None and first + len(segment.lines) > taken + 1:
                segment = segment._replace(lines=segment.lines[: taken + 1 - first], has_checksum=False)
            if segment.lines:
                yield segment
            step += len(segment.lines)
        if taken is not None and step <= taken and step not in self.lost:
            yield self._rebuilt(step, taken + 1 - step)

    def _chosen(self, first: int, stored: _Stored) -> Segment:
        """Without lines if neither they nor their number are known."""
        uri, content = _uri(self._run, first, _LINES), stored.content or b""
        lines = content.splitlines(keepends=True)
        if stored.stated:
            if xxhash.xxh3_64_hexdigest(content) == stored.stated["xxh3_64"]:
                return Segment(first, lines)
            segment = self._rebuilt(first, stored.stated["steps"])
            if xxhash.xxh3_64_hexdigest(segment.content) != stored.stated["xxh3_64"]:
                raise self._unrecoverable(first, len(segment.lines))
            return segment
        if not content.endswith(b"\n") or any(step_of(one) != step for step, one in enumerate(lines, first)):
            return Segment(first, [])
        for step, line in enumerate(lines, first):
            if self._merged.get(step, line) != line:
                raise Damaged(
                    uri,
                    f"it and {MERGED} differ on step {step:,}, and there is no checksum to say which is right",
                    "Delete the wrong one.",
                )
        return Segment(first, lines, stored.fault, has_checksum=False)

    def _rebuilt(self, first: int, steps: int) -> Segment:
        lines = [self._merged.get(step, b"") for step in range(first, first + steps)]
        if not all(lines):
            raise self._unrecoverable(first, steps)
        return Segment(first, lines, self._fault(first, f"It can be rebuilt from {MERGED}."))

    def _unrecoverable(self, first: int, steps: int) -> Damaged:
        return self._fault(
            first,
            f"{MERGED} has no intact copy of steps {first:,} to {first + steps - 1:,} either. Restore one of them, "
            f"or go on without that record by creating the empty file {_uri(self._run, first, _LOST)}.",
        )

    def _fault(self, first: int, remedy: str) -> Damaged:
        uri = _uri(self._run, first, _LINES)
        return Damaged(uri, "it does not hold what rayapp wrote" if storage.exists(uri) else "", remedy)

    @functools.cached_property
    def _merged(self) -> dict[int | None, bytes]:
        """By step. It is read only for a segment that no checksum vouches for."""
        with suppress(FileNotFoundError):
            lines = storage.read_bytes(self._run.path(MERGED)).splitlines(keepends=True)
            return {step_of(line): line for line in lines if line.endswith(b"\n")}
        return {}

    def _read(self, firsts: list[int]) -> Iterator[tuple[int, _Stored]]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for start in range(0, len(firsts), _AT_ONCE):
                some = firsts[start : start + _AT_ONCE]
                yield from zip(some, pool.map(self._stored, some), strict=True)

    def _stored(self, first: int) -> _Stored:
        content = None
        with suppress(FileNotFoundError):
            content = storage.read_bytes(_uri(self._run, first, _LINES))
        try:
            stated = storage.read_checked_json(uri := _uri(self._run, first, _CHECKSUM), FORMAT)
            with storage.parsing(uri):
                return _Stored(content, {key: stated[key] for key in ("steps", "xxh3_64")})
        except FileNotFoundError:
            return _Stored(content, None)
        except Damaged as fault:
            return _Stored(content, None, fault)


def _files(run: RunFolder) -> list[tuple[int, str]]:
    names = (name.partition(".") for name in storage.list_names(run.path("metrics")))
    endings = _LINES, _CHECKSUM, _LOST
    return [
        (int(stem), dot + rest) for stem, dot, rest in names if stem.isdecimal() and dot + rest in endings
    ]


def _uri(run: RunFolder, first: int, ending: str) -> str:
    return run.path("metrics", f"{first:010d}{ending}")
