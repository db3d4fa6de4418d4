"""Calls a user's functions, plain or `async`, several at a time and each within a time limit."""

import asyncio
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from rayapp.runs.activity import mark_progress
from rayapp.threads import in_background

_ASYNC_CONCURRENCY = 16
_POLL_SECONDS = 1.0
_LOOP_LOCK = threading.Lock()


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class TimedOut(Exception):
    """The limit was ours. A `TimeoutError` is one that the function raised itself."""


def default_concurrency(*functions: Callable[..., Any]) -> int:
    """A plain function may not be safe in several threads at once."""
    callables = ((one, type(one).__call__) for one in functions)
    return _ASYNC_CONCURRENCY if all(any(map(inspect.iscoroutinefunction, one)) for one in callables) else 1


def call_all(
    calls: Sequence[Callable[[], Any]],
    concurrency: int,
    timeout: float | None,
    ends_all: Callable[[int, Outcome], bool] = lambda number, outcome: False,
) -> dict[int, Outcome]:
    """Each call's outcome by its number, in order. None is begun after an outcome that `ends_all`.

    A call's time counts from its own start. Past it, a coroutine is cancelled, and a thread is left behind.
    """
    outcomes: dict[int, Outcome] = {}
    running: dict[Future[Outcome], tuple[int, float]] = {}
    begun, ended = 0, False
    while running or (begun < len(calls) and not ended):
        while begun < len(calls) and len(running) < concurrency and not ended:
            attempt = functools.partial(_attempt, calls[begun], timeout)
            future = in_background(attempt) if timeout or concurrency > 1 else _in_this_thread(attempt)
            running[future], begun = (begun, time.monotonic() + (timeout or math.inf)), begun + 1
        soonest = min(deadline for _, deadline in running.values())
        done, _ = wait(running, min(_POLL_SECONDS, max(0, soonest - time.monotonic())), FIRST_COMPLETED)
        if done or timeout:  # A wait with a limit is no hang.
            mark_progress()
        for future, (number, deadline) in list(running.items()):
            if future.done() or deadline <= time.monotonic():
                outcomes[number] = future.result() if future.done() else _timed_out(timeout)
                ended = ends_all(number, outcomes[number]) or ended
                del running[future]
    return dict(sorted(outcomes.items()))


def _in_this_thread(attempt: Callable[[], Outcome]) -> Future[Outcome]:
    """For a function that sets an alarm or keeps a connection, which no other thread could do."""
    future: Future[Outcome] = Future()
    future.set_result(attempt())
    return future


def _attempt(call: Callable[[], Any], timeout: float | None) -> Outcome:
    try:
        value = call()
    except (Exception, SystemExit) as error:
        return Outcome(error=error)
    if inspect.isawaitable(value):
        return asyncio.run_coroutine_threadsafe(_awaited(value, timeout), _event_loop()).result()
    return Outcome(value)


async def _awaited(value: Awaitable[Any], timeout: float | None) -> Outcome:
    try:
        async with asyncio.timeout(timeout):
            try:
                return Outcome(await value)
            except (Exception, SystemExit) as error:
                return Outcome(error=error)
    except TimeoutError:
        return _timed_out(timeout)
    except asyncio.CancelledError as error:  # By the function itself.
        return Outcome(error=error)


def _timed_out(timeout: float | None) -> Outcome:
    return Outcome(error=TimedOut(f"gave no answer within {timeout:g} s"))


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, since a client's connections belong to the loop that opened them."""
    with _LOOP_LOCK:
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    in_background(loop.run_forever)
    return loop
