"""What the rest of rayapp may ask of the machines that it runs on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from rayapp.cluster.fitter import Fitter, Result
from rayapp.runs.events import Event, EventHandler
from rayapp.training.cards import Card
from rayapp.training.worker import Worker

Item = TypeVar("Item")
TrialFunction = Callable[[Fitter, EventHandler, threading.Event], Result | None]
"""A trial's work. It is given its part of the cluster, a handler for its events, and a request to stop."""

POLL_SECONDS = 0.5


class Failure(NamedTuple):
    error: Exception
    retryable: bool
    """Whether the machines caused it, so that another attempt may succeed."""
    node: str | None = None
    """The node that caused it, if one did."""


class Search(Protocol[Result]):
    """Decides which trials run and which stop. Trials are known by name. It is called from one thread."""

    @property
    def has_more(self) -> bool:
        """Whether a trial is left to start. This can become true again when a trial ends."""

    @property
    def halted(self) -> bool:
        """Whether to give up the trials that have not begun."""

    def next(self) -> str | None: ...

    def begin(self, name: str) -> TrialFunction[Result]:
        """Called once the trial has its resources."""

    def handle_event(self, name: str, event: Event) -> None: ...

    def must_stop(self, name: str) -> bool: ...

    def end(self, name: str, result: Result | None, failure: Failure | None) -> None: ...


class Devices(NamedTuple):
    """The devices of one copy of a model, by their names in torch."""

    names: tuple[str, ...]
    threads: int | None


class Pool(Protocol):
    def map_on_devices(
        self,
        start: Callable[[Devices], Callable[[Item], Result]],
        items: Sequence[Item],
        inputs: Sequence[str] = (),
        gpus: int = 1,
    ) -> Iterator[Result]:
        """Each worker calls `start` once, with `gpus` of one node or with CPUs. Results come as they finish."""


class Capacity(NamedTuple):
    """The most that a run may get."""

    kind: str
    """GPU or CPU."""
    workers: int
    on_node: int
    card: Card | None
    """The largest GPU, if all are known."""
    memory_bytes: int | None
    """The largest node's memory, if it is known."""


class Cluster(Fitter, Pool, Protocol):
    """`inputs` are files and folders that every node must see, besides the storage."""

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        """Apply the function to each item on one CPU. Results come as they finish."""

    def run_on_spare(self, function: Callable[[Devices], Result], cancel: threading.Event) -> Result | None:
        """Run it on a device that training leaves free. None if there is none. It may be called from any thread."""

    def capacity(self) -> Capacity:
        """Find the most that a run may get, without starting a node."""

    def check_capacity(self) -> None:
        """Raise now if the recipe's workers could never be placed."""

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        """Run once on every free GPU, or else every node. Return each worker's node and result, and any problems."""

    def search(
        self, search: Search[Result], most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        """Run trials, as many at once as fit, until there are no more. A CPU worker gets `cpus_each` or more."""
