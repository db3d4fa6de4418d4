"""metrics.jsonl, with each step exactly once, on stores that cannot append."""

import json
import time
from collections.abc import Iterator
from typing import Any

import xxhash

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.runs.folder import RunFolder
from rayapp.runs.segments import MERGED, Segments, mark_lost, remove_segments, step_of, write_segment


class MetricsLog:
    """The record is one segment for each checkpoint; metrics.jsonl is those segments end to end."""

    def __init__(self, run: RunFolder, taken: int) -> None:
        self._run = run
        self._unsaved: list[str] = []
        self._saved_steps = taken
        if taken and Segments(run).never_kept:
            mark_lost(run, 1)
        remove_segments(run, after=taken)  # Their checkpoints were never completed.
        merge_metrics(run, taken)

    def add(self, record: dict[str, Any]) -> None:
        line = json.dumps(record) + "\n"
        self._unsaved.append(line)
        if storage.is_local(self._run.uri):  # So that it can be followed as it grows.
            with open(self._run.path(MERGED), "a") as file:
                file.write(line)

    def save_segment(self, step: int) -> None:
        """Call before a checkpoint is completed, so that every saved step has its line. Safe while steps are added."""
        if count := step - self._saved_steps:
            write_segment(self._run, self._saved_steps + 1, "".join(self._unsaved[:count]).encode())
            self._saved_steps = step
            del self._unsaved[:count]

    def close(self) -> None:
        if not storage.is_local(self._run.uri):
            merge_metrics(self._run, self._saved_steps, "".join(self._unsaved))


@storage.retrying
def merge_metrics(run: RunFolder, taken: int, unsaved: str = "") -> None:
    """Writes metrics.jsonl and any damaged segment anew. If a step has no intact copy, it leaves metrics.jsonl."""
    with storage.atomic_writer(run.path(MERGED)) as merged:
        for segment in Segments(run).until(taken):
            if segment.fault or not segment.has_checksum:
                write_segment(run, segment.first, segment.content)
            merged.write(segment.content)
        merged.write(unsaved.encode())


def metrics_faults(run: RunFolder, taken: int, finished: bool) -> list[Damaged]:
    """Return the damage that `merge_metrics` can repair, and raise any other."""
    faults, saved, size, uri = [], xxhash.xxh3_64(), 0, run.path(MERGED)
    for segment in Segments(run).until(taken):
        faults += [segment.fault] if segment.fault else []
        saved.update(content := segment.content)
        size += len(content)
    if size and (finished or storage.is_local(uri)):  # In a store it lags until training ends.
        found = storage.read_bytes(uri) if storage.exists(uri) else None
        if found is None or xxhash.xxh3_64_digest(found if finished else found[:size]) != saved.digest():
            faults.append(Damaged(uri, "" if found is None else "it differs from the segments in metrics/"))
    return faults


def inherit_metrics(parent: RunFolder, branch: RunFolder, taken: int) -> None:
    """Replace a branch's record by that of the steps that it shares with its parent."""
    remove_segments(branch, after=0)
    storage.remove(branch.path(MERGED))
    shared = Segments(parent)
    for segment in shared.until(taken):
        write_segment(branch, segment.first, segment.content)
    for first in shared.lost:
        if first <= taken:
            mark_lost(branch, first)


def record_start(run: RunFolder, taken: int, workers: int, parameters: tuple[int, int]) -> None:
    uri = run.path("starts.jsonl")
    start = {"time": round(time.time(), 3), "step": taken, "workers": workers}
    start["parameters"], start["trained_parameters"] = parameters
    line = json.dumps(start | {"checksum": storage.digest(start)[:16]}) + "\n"
    storage.write_bytes(uri, (storage.read_bytes(uri) if storage.exists(uri) else b"") + line.encode())


def record_samples(run: RunFolder, step: int, samples: list[dict[str, Any]]) -> None:
    lines = (json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
    storage.write_bytes(run.path("samples", f"step-{step:08d}.jsonl"), "".join(lines).encode())


def read_starts(run: RunFolder) -> list[dict[str, Any]]:
    uri, remedy = run.path("starts.jsonl"), "Delete it: only a report's timeline is drawn from it."
    starts = list(_records(uri, remedy))
    for start in starts:
        stated = start.pop("checksum", None)
        if not {"time", "workers"} <= start.keys() or stated not in (None, storage.digest(start)[:16]):
            raise Damaged(uri, "a line fails its checksum", remedy)
    return starts


def saved_metrics(run: RunFolder, taken: int) -> Iterator[dict[str, Any]]:
    """The lines up to a checkpoint's step."""
    for segment in Segments(run).until(taken):
        yield from map(json.loads, segment.lines)


def read_metrics(run: RunFolder) -> Iterator[dict[str, Any]]:
    """Also of a run that is being trained, whose latest steps are only in metrics.jsonl."""
    last, segments = 0, Segments(run)
    for segment in segments.until(None):
        yield from map(json.loads, segment.lines)
        last = segment.first + len(segment.lines) - 1
    for record in _records(run.path(MERGED), "Run `rayapp train` again to have it rebuilt."):
        if record["step"] == last + 1 or (record["step"] > last and last + 1 in segments.lost):
            last = record["step"]
            yield record


def _records(uri: str, remedy: str) -> Iterator[dict[str, Any]]:
    if not storage.exists(uri):
        return
    with storage.open_file(uri) as file:
        for number, line in enumerate(file, 1):
            if step_of(line) is not None:
                yield json.loads(line)
            elif line.strip() and line.endswith((b"\n", b"\r")):  # Otherwise it is still being written.
                raise Damaged(f"{uri}:{number}", "it is not the JSON record of a step", remedy)
