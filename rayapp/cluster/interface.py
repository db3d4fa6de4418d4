"""What the rest of rayapp may ask of the machines that it runs on, and the supervisor of Ray."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from rayapp.cluster.placement import Autoscaler
from rayapp.training.cards import Card
from rayapp.training.worker import Worker

Item = TypeVar("Item")
Result = TypeVar("Result")


class Fitter(Protocol):
    def fit(
        self,
        function: Callable[[Worker], Result | None],
        on_event: Callable[[Any], None],
        stop: threading.Event,
        inputs: Sequence[str] = (),
    ) -> Result | None:
        """Run the function on every worker until rank 0 returns a result, or `stop` is set.

        It is run anew after a fault, and when it returns None because its workers were asked to stop.
        """


Job = Callable[[Fitter, Callable[[Any], None], threading.Event], Any]
"""A trial's work, given its share of the cluster, where to send events, and a request to stop."""


class Search(Protocol):
    """The source of trials, which are known by name. It is called from one thread."""

    @property
    def has_more(self) -> bool:
        """As things stand: a trial's end may call for another."""

    @property
    def halted(self) -> bool:
        """Trials that have not begun are not to be waited for."""

    def next(self) -> str | None: ...

    def begin(self, name: str) -> Job:
        """Once it has its share of the cluster."""

    def hear(self, name: str, event: Any) -> None: ...

    def must_stop(self, name: str) -> bool: ...

    def end(self, name: str, result: Any, failure: "Failure | None") -> None: ...


class Devices(NamedTuple):
    """Those of one copy of a model."""

    names: tuple[str, ...]
    """As torch names them."""
    threads: int | None


class Pool(Protocol):
    def map_on_devices(
        self,
        start: Callable[[Devices], Callable[[Item], Result]],
        items: Sequence[Item],
        inputs: Sequence[str] = (),
        gpus: int = 1,
    ) -> Iterator[Result]:
        """Each worker starts once, with `gpus` of one node or with CPUs. Results come as they finish."""


class Capacity(NamedTuple):
    """The most that a run may get."""

    kind: str
    """GPU or CPU."""
    workers: int
    on_node: int
    card: Card | None
    """The largest, if all are known."""
    memory_bytes: int | None
    """Of the largest node, if that is known."""


class Cluster(Fitter, Pool, Protocol):
    """`inputs` are files and folders that every node must see, besides the storage."""

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        """Results in the order in which they finish."""

    def capacity(self) -> Capacity:
        """Found without starting a node."""

    def check_capacity(self) -> None:
        """Refuse now if the recipe's workers could never be placed."""

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        """Once, on every free GPU or else every node: each worker's node and result, and what went wrong."""

    def search(
        self, search: Search, most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        """Run trials, as many at once as fit, until there are no more. A CPU worker gets `cpus_each` or more."""


class Survey(NamedTuple):
    alive: set[str]
    leaving: set[str]
    """Nodes under a preemption notice."""
    total: dict[str, int]
    """Of one resource, on each node that workers may use."""
    free: dict[str, int]

    def without(self, nodes: set[str]) -> "Survey":
        total, free = ({node: one[node] for node in one.keys() - nodes} for one in (self.total, self.free))
        return self._replace(total=total, free=free)


class Nodes(Protocol):
    autoscaler: Autoscaler | None
    have_trained: bool
    """Until then an unfit node is the user's to mend. Afterwards nobody may be watching, and it is left out."""

    def survey(self, kind: str) -> Survey: ...

    def shun(self, node: str) -> None: ...

    def silent(self, nodes: Collection[str]) -> set[str]: ...

    def ask_for(self, kind: str, count: int) -> None: ...

    def name(self, node: str) -> str: ...


class Failure(NamedTuple):
    error: Exception
    retryable: bool
    """A fault of the machines, which another attempt may not meet."""
    node: str | None = None
    """If one node is to blame."""


class Attempt(Protocol[Result]):
    """One group of workers."""

    ended: bool
    result: Result | None
    failure: Failure | None

    def events(self, stop: bool) -> list[Any]:
        """What the workers have posted, after a short wait. With `stop`, they are asked to save and return."""

    def close(self) -> None: ...
