"""The cluster's verbs in this process, with one worker and no Ray."""

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from rayapp.cluster.devices import least_used_first, number_as_nvml_does, visible_gpus
from rayapp.cluster.interface import Item, Result, Worker
from rayapp.cluster.prefetch import Prefetcher, chunks
from rayapp.errors import UserError
from rayapp.recipe.schema import Cluster as Settings


class LocalCluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        return map(function, items)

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
            return function(_LocalWorker(self._device(on_event), on_event, stop, cleanup))

    def _device(self, on_event: Callable[[Any], None]) -> str:
        visible = visible_gpus()
        if gpus := least_used_first(self._settings, visible):
            number_as_nvml_does()
            on_event(f"{socket.gethostname()}: rank 0 on GPU {gpus[0].name}")
            return f"cuda:{visible.index(gpus[0])}"
        if self._settings.accelerator == "gpu":
            raise UserError("cluster.accelerator is gpu, but this process sees no NVIDIA GPU.")
        return "cpu"


class _LocalWorker:
    rank, workers, workers_on_node, host = 0, 1, 1, "127.0.0.1"
    threads: int | None = None

    def __init__(
        self, device: str, on_event: Callable[[Any], None], stop: threading.Event, cleanup: ExitStack
    ) -> None:
        self.device, self._on_event, self._stop, self._cleanup = device, on_event, stop, cleanup

    def from_first(self, value: Item) -> Item:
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
