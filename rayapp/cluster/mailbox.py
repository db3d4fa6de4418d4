"""Between the driver and its workers while they train. `ray.train.report` would halt every worker."""

from typing import Any, NamedTuple

import ray

from rayapp.cluster.nodes import on_node, this_node


class Arrived(NamedTuple):
    """Each worker's first message."""

    rank: int
    host: str
    device: str
    placement_group: Any


class Returned(NamedTuple):
    """The last message of a worker that stays for more."""

    rank: int
    result: Any


class Mailbox:
    """It serves one attempt at a time, so that workers who were given up on are not heard."""

    def __init__(self) -> None:
        self._attempt: str | None = None
        self._function = b""
        self._events: list[Any] = []
        self._stop = False

    def serve(self, attempt: str | None, function: bytes = b"") -> None:
        """`function` is for workers that are there already, and ask for it."""
        self._attempt, self._function, self._events, self._stop = attempt, function, [], False

    def order(self, done: str | None) -> tuple[str | None, bytes]:
        return self._attempt, b"" if self._attempt == done else self._function

    def post(self, attempt: str, event: Any) -> bool:
        if attempt == self._attempt:
            self._events.append(event)
        return attempt == self._attempt

    def stop_requested(self, attempt: str) -> bool:
        return self._stop or attempt != self._attempt

    def collect(self, stop: bool) -> list[Any]:
        self._stop = stop
        events, self._events = self._events, []
        return events


def start_mailbox() -> Any:
    return ray.remote(Mailbox).options(num_cpus=0, label_selector=on_node(this_node())).remote()
