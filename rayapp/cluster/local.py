"""The cluster's verbs in this process, with one worker and no Ray."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from rayapp.cluster.interface import Item, Result, Worker
from rayapp.cluster.prefetch import Prefetcher, chunks
from rayapp.errors import UserError
from rayapp.recipe.schema import Cluster as Settings


class LocalCluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        return map(function, items)

    def check_capacity(self) -> None:
        """One worker sees the same batches as any number, so `cluster.workers` is no obstacle."""

    def fit(
        self, function: Callable[[Worker], Result], on_event: Callable[[Any], None], stop: threading.Event
    ) -> Result:
        with ExitStack() as cleanup:
            return function(_LocalWorker(self._settings.accelerator, on_event, stop, cleanup))


class _LocalWorker:
    rank, workers, workers_on_node, host = 0, 1, 1, "127.0.0.1"
    threads: int | None = None

    def __init__(
        self, accelerator: str, on_event: Callable[[Any], None], stop: threading.Event, cleanup: ExitStack
    ) -> None:
        self._accelerator, self._on_event, self._stop, self._cleanup = accelerator, on_event, stop, cleanup

    def device(self) -> str:
        import torch

        if self._accelerator != "cpu" and torch.cuda.is_available():
            return "cuda:0"
        if self._accelerator == "gpu":
            raise UserError("cluster.accelerator is gpu, but torch finds no CUDA device here.")
        return "cpu"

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
