"""metrics.jsonl, with each step exactly once, on stores that cannot append."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rayapp import storage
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


def _segments(run: RunFolder) -> list[str]:
    return [
        name for name in storage.list_names(run.path("metrics")) if name.removesuffix(".jsonl").isdecimal()
    ]


def _first_step(segment: str) -> int:
    return int(segment.removesuffix(".jsonl"))
