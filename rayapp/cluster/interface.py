"""What the rest of rayapp may ask of the machines that it runs on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Worker(Protocol):
    """One training process."""

    rank: int
    workers: int
    workers_on_node: int
    host: str
    threads: int | None

    def device(self) -> str:
        """As torch names it."""

    def from_first(self, value: Item) -> Item:
        """Rank 0's value, on every worker."""

    def post(self, event: Any) -> None:
        """To the driver, without waiting."""

    def stop_requested(self) -> bool: ...

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        """An item for each step, in order. Reading ahead begins at once."""


class Cluster(Protocol):
    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Results in the order in which they finish."""

    def check_capacity(self) -> None:
        """Refuse now if the recipe's workers could never be placed."""

    def fit(
        self, function: Callable[[Worker], Result], on_event: Callable[[Any], None], stop: threading.Event
    ) -> Result:
        """Run the function on every worker, and return rank 0's result."""
