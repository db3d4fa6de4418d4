"""An actor that carries messages between the driver and its workers. `ray.train.report` would be a barrier."""

from typing import Generic, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from rayapp.cluster.fitter import Result
from rayapp.cluster.heartbeat import Heartbeat
from rayapp.cluster.interface import Failure
from rayapp.cluster.nodes import on_node, this_node
from rayapp.runs.events import Event


class WorkerStarted(NamedTuple):
    rank: int
    host: str
    device: str
    placement_group: PlacementGroup


class WorkerReturned(NamedTuple, Generic[Result]):
    rank: int
    node: str
    result: Result | None


Message = Event | WorkerStarted | WorkerReturned[object] | Failure


class Mailbox:
    """It serves one attempt at a time, and drops the messages of earlier attempts' workers."""

    def __init__(self) -> None:
        self._beats: dict[str, dict[int, Heartbeat]] = {}
        self.serve(None)

    def serve(self, attempt: str | None, function: bytes = b"") -> None:
        """`function` is for workers that are running already, and fetch it."""
        self._attempt, self._function, self._stop = attempt, function, False
        self._messages: list[Message] = []

    def fetch(self, finished_attempt: str | None) -> tuple[str | None, bytes]:
        return self._attempt, b"" if self._attempt == finished_attempt else self._function

    def post(self, attempt: str, message: Message) -> bool:
        if attempt == self._attempt:
            self._messages.append(message)
        return attempt == self._attempt

    def stop_requested(self, attempt: str) -> bool:
        return self._stop or attempt != self._attempt

    def serves(self, attempt: str) -> bool:
        return attempt == self._attempt

    def beat(self, sender: str, *beats: Heartbeat) -> None:
        """`sender` is an attempt or, in a sweep's own mailbox, a trial."""
        self._beats.setdefault(sender, {}).update({beat.rank: beat for beat in beats})

    def beats(self, senders: list[str]) -> list[dict[int, Heartbeat]]:
        """Return each rank's latest, and forget those of other senders."""
        self._beats = {sender: self._beats.get(sender, {}) for sender in senders}
        return list(self._beats.values())

    def collect(self, stop: bool) -> list[Message]:
        self._stop = stop
        messages, self._messages = self._messages, []
        return messages


def start_mailbox() -> ActorHandle:
    return ray.remote(Mailbox).options(num_cpus=0, label_selector=on_node(this_node())).remote()
