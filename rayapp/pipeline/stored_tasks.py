"""Run curation's tasks on the cluster, except those whose result is stored already."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.errors import Damaged
from rayapp.pipeline.repairs import damaged_files
from rayapp.reporting.progress import Progress

_FORMAT = 2


class NamedTask(Protocol):
    @property
    def name(self) -> str:
        """A hash of all that decides its result."""

    def run(self) -> Any: ...


def intact_files(folder: str) -> dict[str, int]:
    damaged = damaged_files.get()
    return {name: size for name, size in storage.file_sizes(folder).items() if name not in damaged}


def with_progress(results: Iterable[Any], unit: str, total: int, progress: Progress) -> list[Any]:
    found = []
    progress.begin(unit, total)
    for result in results:
        found.append(result)
        progress.advance(len(found))
    progress.end()
    return found


class TaskRunner:
    def __init__(self, folder: str, cluster: Cluster, progress: Progress) -> None:
        self._folder, self._cluster, self._progress = folder, cluster, progress
        self.stored = intact_files(folder)
        self.in_process = True
        """Whether the work is too little to be worth sending to the cluster."""

    def run(self, function: Callable[[Any], Any], tasks: Sequence[Any], unit: str) -> list[Any]:
        """The results come in any order."""
        if self.in_process or not tasks:
            return list(map(function, tasks))
        return with_progress(self._cluster.map(function, tasks), unit, len(tasks), self._progress)

    def results(
        self, tasks: Sequence[NamedTask], unit: str, usable: Callable[[Any], bool] = bool
    ) -> list[Any]:
        """Each task's result, in order. A stored one serves if it is `usable`."""
        names = [task.name for task in tasks]
        with ThreadPoolExecutor(32) as pool:
            found = dict(zip(names, pool.map(self._stored_result, names), strict=True))
        missing = {
            name: task
            for name, task in zip(names, tasks, strict=True)
            if not (found[name] and usable(found[name]))
        }
        found |= self.run(partial(_run_and_store, self._folder), list(missing.values()), unit)
        return [found[name] for name in names]

    def _stored_result(self, name: str) -> Any:
        if f"{name}.json" in self.stored:
            with suppress(Damaged, FileNotFoundError):
                return storage.read_checked_json(storage.join(self._folder, f"{name}.json"), _FORMAT)[
                    "result"
                ]
        return None


@storage.retrying
def _run_and_store(folder: str, task: NamedTask) -> tuple[str, Any]:
    name, result = task.name, task.run()
    storage.write_checked_json(storage.join(folder, f"{name}.json"), {"format": _FORMAT, "result": result})
    return name, result
