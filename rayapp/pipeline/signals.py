"""Ctrl-C and SIGTERM as a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rayapp.reporting.progress import Progress


@contextmanager
def stop_on_signals(
    progress: Progress, stop: threading.Event, resume_point: Callable[[], str] | None = None
) -> Iterator[threading.Event]:
    """The first signal asks for a checkpoint. A second, or one before there is anything to save, interrupts.

    `resume_point` says where another job would begin, for the log of one that is killed before it has saved.
    """

    def announce() -> None:
        otherwise = f" Without it, {resume_point()}." if resume_point else ""
        progress.stopping(f"Stopping after a checkpoint.{otherwise} Press Ctrl-C again to quit without one.")

    def on_signal(*_: object) -> None:
        if stop.is_set() or not progress.training:
            raise KeyboardInterrupt
        stop.set()
        progress.status.enter("stopping")
        # Not from here: the signal may have come in the middle of a write to the same stream.
        threading.Thread(target=announce).start()

    with _handling((signal.SIGINT, signal.SIGTERM), on_signal):
        yield stop


def interrupt_on_sigterm() -> AbstractContextManager[None]:
    """Treat SIGTERM as Ctrl-C where it would end the process without a word."""
    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return _handling([signal.SIGTERM] * unhandled, signal.default_int_handler)


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[..., Any]) -> Iterator[None]:
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
