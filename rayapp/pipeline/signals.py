"""Ctrl-C and SIGTERM as a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rayapp.reporting.progress import Progress


@contextmanager
def stop_on_signals(progress: Progress, stop: threading.Event) -> Iterator[threading.Event]:
    """The first signal asks for a checkpoint. A second, or one before there is anything to save, interrupts."""

    def on_signal(*_: object) -> None:
        if stop.is_set() or not progress.training:
            raise KeyboardInterrupt
        stop.set()
        # Not from here: the signal may have come in the middle of a write to the same stream.
        message = "Stopping after a checkpoint. Press Ctrl-C again to quit without one."
        threading.Thread(target=progress.note, args=(message,)).start()

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, on_signal) for number in handled}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
