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
    """As torch names it."""

    def broadcast(self, value: Item) -> Item:
        """Rank 0's value, on every worker."""

    def post(self, event: Event) -> None:
        """To the driver, without waiting."""

    def stop_requested(self) -> bool: ...

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        """An item for each step, in order. Reading ahead begins at once."""
