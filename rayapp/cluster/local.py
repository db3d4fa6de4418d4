"""The cluster's verbs in this process, with one worker and no Ray."""

import functools
import gc
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from rayapp.cluster.devices import Gpu, least_used_first, number_as_nvml_does, this_machine, visible_gpus
from rayapp.cluster.fitter import Result, Runner, WorkerFunction
from rayapp.cluster.interface import Capacity, Cluster, Devices, Failure, Item, Search
from rayapp.cluster.local_watch import watched_here
from rayapp.cluster.placement import require_gpus_on_a_node
from rayapp.cluster.prefetch import chunks, prefetch
from rayapp.errors import UserError
from rayapp.models.child_process import call_in_child
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.runs.events import Event, EventHandler
from rayapp.training.worker import Worker


class LocalCluster(Cluster):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chosen: list[Gpu] = []

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        return map(function, items)

    def map_on_devices(
        self,
        start: Callable[[Devices], Callable[[Item], Result]],
        items: Sequence[Item],
        inputs: Sequence[str] = (),
        gpus: int = 1,
    ) -> Iterator[Result]:
        names = self.devices()
        require_gpus_on_a_node(gpus, len(names))
        return map(start(Devices(tuple(names[:gpus]), None)), items)

    def run_on_spare(self, function: Callable[[Devices], Result], cancel: threading.Event) -> Result | None:
        if len(names := self.devices()) < 2:
            return None
        return call_in_child(
            functools.partial(function, Devices((names[1],), 1)), "A spare GPU's work", cancel
        )

    def capacity(self) -> Capacity:
        capacity = this_machine(self._settings)._replace(workers=1, on_node=1)
        if capacity.kind != "GPU":
            self._require_cpu_allowed()
        return capacity

    def check_capacity(self) -> None:
        """One worker sees the same batches as any number, so `cluster.workers` is no obstacle."""

    def runner(self, on_event: EventHandler, stop: threading.Event, inputs: Sequence[str]) -> Runner:
        device = self.devices()[0]
        if self._chosen:
            on_event(f"{socket.gethostname()}: rank 0 on GPU {self._chosen[0].name}")

        def run_once(function: WorkerFunction[Result]) -> Result | None:
            with watched_here(self._settings.hang_seconds, on_event):
                return run_here(device, None, on_event, stop, function)

        return run_once

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        result = run_here(self.devices()[0], None, print, threading.Event(), function)
        return [] if result is None else [("", result)], []

    def search(
        self, search: Search[Result], most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        while name := search.next():
            self._run_trial(search, name)
            gc.collect()  # Frees the trial's model.

    def _run_trial(self, search: Search[Result], name: str) -> None:
        stop, job, lock = threading.Event(), search.begin(name), threading.Lock()
        search_errors: list[Exception] = []

        def on_event(event: Event) -> None:
            with lock:  # Checkpoints are announced from another thread.
                try:
                    search.handle_event(name, event)
                except Exception as error:
                    search_errors.append(error)
                    raise
                if search.must_stop(name):
                    stop.set()

        result, failure = None, None
        try:
            result = job(self, on_event, stop)
        except Exception as error:
            if search_errors:
                raise
            failure = Failure(error, retryable=False)
        search.end(name, result, failure)

    def devices(self) -> list[str]:
        """Return the devices' names in torch, the least used first."""
        visible = visible_gpus()
        # Chosen once: afterwards this process's own use would make it look busy.
        if gpus := self._chosen or least_used_first(self._settings, visible):
            self._chosen = gpus
            number_as_nvml_does()
            return [f"cuda:{[one.name for one in visible].index(gpu.name)}" for gpu in gpus]
        self._require_cpu_allowed()
        return ["cpu"]

    def _require_cpu_allowed(self) -> None:
        if self._settings.accelerator == "gpu":
            raise UserError("cluster.accelerator is gpu, but this process sees no NVIDIA GPU.")


def run_here(
    device: str,
    threads: int | None,
    on_event: EventHandler,
    stop: threading.Event,
    function: WorkerFunction[Result],
) -> Result | None:
    """Run the function with this process as its only worker."""
    with ExitStack() as cleanup:
        return function(LocalWorker(device, threads, on_event, stop, cleanup))


@dataclass
class LocalWorker:
    device: str
    threads: int | None
    on_event: EventHandler
    stop: threading.Event
    cleanup: ExitStack

    rank, workers, workers_on_node, host = 0, 1, 1, "127.0.0.1"

    def broadcast(self, value: Item) -> Item:
        return value

    def post(self, event: Event) -> None:
        self.on_event(event)

    def stop_requested(self) -> bool:
        return self.stop.is_set()

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        return prefetch(map(read, chunks(steps, steps_per_read)), 3, self.cleanup)
