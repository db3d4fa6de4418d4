"""metrics.jsonl, with each step exactly once, on stores that cannot append."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.folder import RunFolder


class MetricsLog:
    """The record is one segment for each checkpoint; metrics.jsonl is those segments end to end."""

    def __init__(self, run: RunFolder, taken: int) -> None:
        self._run = run
        self._unsaved: list[str] = []
        self._saved_steps = taken
        for name in _segments(run):
            if _first_step(name) > taken:  # Its checkpoint was never completed.
                storage.remove(run.path("metrics", name))
        self._merge()

    def add(self, record: dict[str, Any]) -> None:
        line = json.dumps(record) + "\n"
        self._unsaved.append(line)
        if storage.is_local(self._run.uri):  # So that it can be followed as it grows.
            with open(self._run.path("metrics.jsonl"), "a") as file:
                file.write(line)

    def save_segment(self, step: int) -> None:
        """Before a checkpoint is completed, so that every saved step has its line. Later ones may be added meanwhile."""
        if count := step - self._saved_steps:
            name = f"{self._saved_steps + 1:010d}.jsonl"
            storage.write_bytes(self._run.path("metrics", name), "".join(self._unsaved[:count]).encode())
            self._saved_steps = step
            del self._unsaved[:count]

    def close(self) -> None:
        if not storage.is_local(self._run.uri):
            self._merge()

    @storage.patient
    def _merge(self) -> None:
        with storage.atomic_writer(self._run.path("metrics.jsonl")) as merged, ThreadPoolExecutor(32) as pool:
            segments = (self._run.path("metrics", name) for name in _segments(self._run))
            for segment in pool.map(storage.read_bytes, segments):
                merged.write(segment)
            merged.write("".join(self._unsaved).encode())


def inherit_metrics(parent: RunFolder, branch: RunFolder, taken: int) -> None:
    """Replace a branch's record by that of the steps that it shares with its parent."""
    for name in _segments(branch):
        storage.remove(branch.path("metrics", name))
    for name in _segments(parent):
        if _first_step(name) <= taken:
            storage.write_bytes(
                branch.path("metrics", name), storage.read_bytes(parent.path("metrics", name))
            )


def record_start(run: RunFolder, taken: int, workers: int) -> None:
    uri = run.path("starts.jsonl")
    line = json.dumps({"time": round(time.time(), 3), "step": taken, "workers": workers}) + "\n"
    storage.write_bytes(uri, (storage.read_bytes(uri) if storage.exists(uri) else b"") + line.encode())


def record_samples(run: RunFolder, step: int, samples: list[dict[str, Any]]) -> None:
    lines = (json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
    storage.write_bytes(run.path("samples", f"step-{step:08d}.jsonl"), "".join(lines).encode())


def read_starts(run: RunFolder) -> list[dict[str, Any]]:
    return list(_records(run.path("starts.jsonl")))


def read_metrics(run: RunFolder) -> Iterator[dict[str, Any]]:
    """Also of a run that is being trained."""
    last = 0
    for record in _records(run.path("metrics.jsonl")):
        last += 1
        yield record
    for name in _segments(run):
        if _first_step(name) > last:
            yield from _records(run.path("metrics", name))


def _records(uri: str) -> Iterator[dict[str, Any]]:
    if not storage.exists(uri):
        return
    with storage.open_file(uri) as file:
        for number, line in enumerate(file, 1):
            record = None
            with suppress(ValueError):
                record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int | float):
                yield record
            elif line.strip() and line.endswith((b"\n", b"\r")):  # Otherwise it is still being written.
                raise UserError(f"{uri}:{number} is damaged: it is not the JSON record of a step.")


def _segments(run: RunFolder) -> list[str]:
    return [
        name for name in storage.list_names(run.path("metrics")) if name.removesuffix(".jsonl").isdecimal()
    ]


def _first_step(segment: str) -> int:
    return int(segment.removesuffix(".jsonl"))
