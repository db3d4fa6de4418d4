"""The saved metrics: a segment for each checkpoint, checked, with metrics.jsonl as a second copy."""

import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.runs.folder import RunFolder
from rayapp.threads import map_in_groups

FORMAT = 2
MERGED = "metrics.jsonl"
_LINES, _CHECKSUM, _LOST = ".jsonl", ".json", ".lost"
_AT_ONCE = 32


class Segment(NamedTuple):
    first: int
    """Its first step."""
    lines: list[bytes]
    fault: Damaged | None = None
    """Set if its files are damaged and it was read from the other copy."""
    has_checksum: bool = True

    @property
    def content(self) -> bytes:
        return b"".join(self.lines)


class _Stored(NamedTuple):
    content: bytes | None
    stated: dict[str, Any] | None
    """Its steps and checksum."""
    fault: Damaged | None = None
    """Set if the checksum file is damaged."""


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
    """The step of a JSON line, or None if the line is not a step's record."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
            return record["step"]
    return None


class Segments:
    """Reads a run's segments, and changes no file."""

    def __init__(self, run: RunFolder) -> None:
        self._run, files = run, _files(run)
        self._firsts = sorted({first for first, _ in files})
        self.lost = {first for first, ending in files if ending == _LOST}
        """The first steps of the segments that the user has marked as lost."""

    @property
    def count(self) -> int:
        return len(self._firsts)

    def count_after(self, step: int) -> int:
        return sum(first > step for first in self._firsts)

    @property
    def never_kept(self) -> bool:
        """True for a checkpoint that was copied elsewhere without its metrics."""
        return not self._firsts and not storage.exists(self._run.path(MERGED))

    def until(self, taken: int | None) -> Iterator[Segment]:
        """Yield the segments up to step `taken`, or all of them. Raises Damaged if no copy is intact."""
        if self.never_kept:
            return
        step = 1
        firsts = [first for first in self._firsts if taken is None or first <= taken]
        for first, stored in map_in_groups(self._stored, firsts, _AT_ONCE):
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
        """Read a segment from whichever copy is intact. It has no lines if not even their number is known."""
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
        """The lines of metrics.jsonl by step. Only a segment without a valid checksum needs them."""
        with suppress(FileNotFoundError):
            lines = storage.read_bytes(self._run.path(MERGED)).splitlines(keepends=True)
            return {step_of(line): line for line in lines if line.endswith(b"\n")}
        return {}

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
