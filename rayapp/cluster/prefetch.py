"""Reading batches ahead in a thread."""

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack

from rayapp.cluster.interface import Item
from rayapp.runs.activity import current_activity
from rayapp.threads import in_background


def chunks(steps: range, size: int) -> Iterator[range]:
    return (steps[start : start + size] for start in range(0, len(steps), size))


def prefetch(reads: Iterator[list[Item]], ahead: int, cleanup: ExitStack) -> Iterator[Item]:
    """Yield the items of each read. A thread stays `ahead` reads in front, from now until `cleanup` closes."""
    ready: queue.SimpleQueue[list[Item] | None] = queue.SimpleQueue()
    free_slots, closed = threading.Semaphore(ahead), threading.Event()
    activity = current_activity.get()

    def produce() -> None:
        activity.reader = threading.get_ident()
        while free_slots.acquire() and not closed.is_set() and (items := next(reads, None)) is not None:
            ready.put(items)

    def consume() -> Iterator[Item]:
        for items in iter(ready.get, None):
            free_slots.release()
            yield from items
        producer.result()  # Raises its error, if it had one.

    producer = in_background(produce)
    producer.add_done_callback(lambda _: ready.put(None))
    cleanup.callback(free_slots.release)
    cleanup.callback(closed.set)
    return consume()
