"""What training code may ask of the process that it runs in. `cluster` implements it, with Ray and without."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from rayapp.runs.events import Event

Item = TypeVar("Item")


class Worker(Protocol):
    """One training process."""

    rank: int
    workers: int
    workers_on_node: int
    host: str
    threads: int | None
    device: str
    """Its name in torch, such as cuda:0."""

    def broadcast(self, value: Item) -> Item:
        """Return rank 0's value on every worker."""

    def post(self, event: Event) -> None:
        """Send an event to the driver, without waiting."""

    def stop_requested(self) -> bool: ...

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        """Yield an item for each step, in order. Prefetching begins at once."""
