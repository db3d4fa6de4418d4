"""Work in the background."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Run a function in a daemon thread, which unlike an executor's does not hold up the program's exit."""
    future: Future[Result] = Future()
    threading.Thread(target=_settle, args=(future, function), daemon=True).start()
    return future


def map_in_groups(
    function: Callable[[Item], Result], items: Sequence[Item], size: int
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, from `size` threads. At most `size` results are in memory."""
    with ThreadPoolExecutor(size) as pool:
        for start in range(0, len(items), size):
            group = items[start : start + size]
            yield from zip(group, pool.map(function, group), strict=True)


class OneThread:
    """A daemon thread for one function after another."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        in_background(self._work)

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiting.put((future, function))
        return future

    def _work(self) -> None:
        while True:
            _settle(*self._waiting.get())


def _settle(future: Future[Result], function: Callable[[], Result]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
