"""Work in the background."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """In a daemon thread, which unlike an executor's does not hold up the program's exit."""
    future: Future[Result] = Future()
    threading.Thread(target=_settle, args=(future, function), daemon=True).start()
    return future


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
