"""Reading ahead in a thread."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


def chunks(steps: range, size: int) -> Iterator[range]:
    return (steps[start : start + size] for start in range(0, len(steps), size))


class Prefetcher(Generic[Item]):
    """Iterates over the items of lists that a thread produces, a few lists ahead."""

    def __init__(self, produce: Callable[[], Iterator[list[Item]]], ahead: int) -> None:
        self._ready: queue.Queue[list[Item] | BaseException | None] = queue.Queue(ahead)
        self._closed = threading.Event()
        threading.Thread(target=self._fill, args=(produce,), name="prefetch", daemon=True).start()

    def __iter__(self) -> Iterator[Item]:
        while (ready := self._ready.get()) is not None:
            if isinstance(ready, BaseException):
                raise ready
            yield from ready

    def close(self) -> None:
        self._closed.set()

    def _fill(self, produce: Callable[[], Iterator[list[Item]]]) -> None:
        try:
            for ready in itertools.chain(produce(), [None]):
                if not self._offer(ready):
                    return
        except BaseException as error:
            self._offer(error)

    def _offer(self, ready: list[Item] | BaseException | None) -> bool:
        while not self._closed.is_set():
            try:
                self._ready.put(ready, timeout=0.5)
            except queue.Full:
                continue
            return True
        return False
