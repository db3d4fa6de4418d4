"""The cluster's verbs in this process, with one worker and no Ray."""

import gc
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from rayapp.cluster.devices import Gpu, least_used_first, number_as_nvml_does, this_machine, visible_gpus
from rayapp.cluster.interface import Capacity, Devices, Failure, Item, Result, Search, Worker
from rayapp.cluster.placement import require_gpus_on_a_node
from rayapp.cluster.prefetch import Prefetcher, chunks
from rayapp.errors import UserError
from rayapp.recipe.schema import Cluster as Settings


class LocalCluster:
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

    def capacity(self) -> Capacity:
        capacity = this_machine(self._settings)._replace(workers=1, on_node=1)
        if self._settings.accelerator == "gpu" and capacity.kind != "GPU":
            raise _no_gpu()
        return capacity

    def check_capacity(self) -> None:
        """One worker sees the same batches as any number, so `cluster.workers` is no obstacle."""

    def fit(
        self,
        function: Callable[[Worker], Result | None],
        on_event: Callable[[Any], None],
        stop: threading.Event,
        inputs: Sequence[str] = (),
    ) -> Result | None:
        with ExitStack() as cleanup:
            return function(OnlyWorker(self._device(on_event), None, on_event, stop, cleanup))

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        with ExitStack() as cleanup:
            return [
                ("", function(OnlyWorker(self.devices()[0], None, print, threading.Event(), cleanup)))
            ], []

    def search(
        self, search: Search, most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        while name := search.next():
            self._run_trial(search, name)
            gc.collect()  # Its model.

    def _run_trial(self, search: Search, name: str) -> None:
        stop, job, turn = threading.Event(), search.begin(name), threading.Lock()
        faults_of_search: list[Exception] = []

        def on_event(event: Any) -> None:
            with turn:  # Checkpoints are announced from another thread.
                try:
                    search.hear(name, event)
                except Exception as error:
                    faults_of_search.append(error)
                    raise
                if search.must_stop(name):
                    stop.set()

        result, failure = None, None
        try:
            result = job(self, on_event, stop)
        except Exception as error:
            if faults_of_search:
                raise
            failure = Failure(error, retryable=False)
        search.end(name, result, failure)

    def _device(self, on_event: Callable[[Any], None]) -> str:
        name = self.devices()[0]
        if self._chosen:
            on_event(f"{socket.gethostname()}: rank 0 on GPU {self._chosen[0].name}")
        return name

    def devices(self) -> list[str]:
        """As torch names them, the least used first."""
        visible = visible_gpus()
        # Chosen once: afterwards this process's own use would make it look busy.
        if gpus := self._chosen or least_used_first(self._settings, visible):
            self._chosen = gpus
            number_as_nvml_does()
            return [f"cuda:{[one.name for one in visible].index(gpu.name)}" for gpu in gpus]
        if self._settings.accelerator == "gpu":
            raise _no_gpu()
        return ["cpu"]


def _no_gpu() -> UserError:
    return UserError("cluster.accelerator is gpu, but this process sees no NVIDIA GPU.")


class OnlyWorker:
    """This process, with no group around it."""

    rank, workers, workers_on_node, host = 0, 1, 1, "127.0.0.1"

    def __init__(
        self,
        device: str,
        threads: int | None,
        on_event: Callable[[Any], None],
        stop: threading.Event,
        cleanup: ExitStack,
    ) -> None:
        self.device, self.threads = device, threads
        self._on_event, self._stop, self._cleanup = on_event, stop, cleanup

    def broadcast(self, value: Item) -> Item:
        return value

    def post(self, event: Any) -> None:
        self._on_event(event)

    def stop_requested(self) -> bool:
        return self._stop.is_set()

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        prefetcher = Prefetcher(lambda: map(read, chunks(steps, steps_per_read)), ahead=2)
        return iter(self._cleanup.enter_context(closing(prefetcher)))
