"""Passing steps on to experiment trackers, from the driver. A tracker that fails never holds up training."""

import importlib.util
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

from rayapp.errors import UserError, brief
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Tracking
from rayapp.reporting.services import MLflowRun, Timed, WandBRun
from rayapp.runs.events import StepDone
from rayapp.runs.folder import RunFolder
from rayapp.threads import in_background

_SERVICES: dict[str, Callable[[Recipe, RunFolder, str], MLflowRun | WandBRun]] = {
    "mlflow": MLflowRun,
    "wandb": WandBRun,
}
_GATHERING_SECONDS = 1
_CLOSING_SECONDS = 60


def require_clients(tracking: Tracking) -> None:
    for name, settings in tracking:
        if settings and not importlib.util.find_spec(name):
            raise UserError(f"tracking.{name} needs its client: install rayapp with its [{name}] extra.")


class Tracked:
    """One run, in every tracker that its recipe names."""

    def __init__(self, senders: list["_Sender"]) -> None:
        self._senders = senders

    def add(self, event: Any) -> None:
        for sender in self._senders if isinstance(event, StepDone) else ():
            sender.send(self, (time.time(), event))

    def close(self, status: str) -> None:
        senders, self._senders = self._senders, []
        for sender in senders:
            sender.send(self, status)


class Trackers:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._senders: dict[str, _Sender] = {}
        self._opened: list[Tracked] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        for tracked in self._opened:
            tracked.close("paused" if kind in (None, KeyboardInterrupt) else "failed")
        sending = {sender.finish(): name for name, sender in self._senders.items()}
        for late in wait(sending, _CLOSING_SECONDS).not_done:
            self._note(f"Warning: tracking.{sending[late]} is not answering, and lacks the last steps.")

    def open(self, recipe: Recipe, run: RunFolder) -> Tracked:
        names = [name for name, settings in recipe.tracking if settings]
        for name in set(names) - self._senders.keys():
            self._senders[name] = _Sender(name, self._note)
        self._opened.append(tracked := Tracked([self._senders[name] for name in names]))
        if names:
            opening = _Opening(recipe, run, run.tracking_id())
            for name in names:
                self._senders[name].send(tracked, opening)
        return tracked


class _Opening(NamedTuple):
    recipe: Recipe
    run: RunFolder
    identifier: str


class _Sender:
    """One thread for each tracker, since their clients are not made to be set up from several at once."""

    def __init__(self, name: str, note: Callable[[str], None]) -> None:
        self._name, self._note = name, note
        self._queue: queue.SimpleQueue[tuple[Tracked, _Opening | Timed | str] | None] = queue.SimpleQueue()
        self._runs: dict[Tracked, MLflowRun | WandBRun] = {}
        self._warned = False
        self._sending = in_background(self._send_all)

    def send(self, tracked: Tracked, message: _Opening | Timed | str) -> None:
        self._queue.put((tracked, message))

    def finish(self) -> Future[None]:
        self._queue.put(None)
        return self._sending

    def _send_all(self) -> None:
        while True:
            gathered = [self._queue.get()]
            gathered += [self._queue.get() for _ in range(self._queue.qsize())]
            by_run: dict[Tracked, list[Any]] = {}
            for tracked, message in filter(None, gathered):
                by_run.setdefault(tracked, []).append(message)
            for tracked, messages in by_run.items():
                try:
                    self._deliver(tracked, messages)
                except Exception as error:  # Each client has errors of its own.
                    self._warn(error)
            if None in gathered:
                return
            time.sleep(_GATHERING_SECONDS)

    def _deliver(self, tracked: Tracked, messages: list[Any]) -> None:
        if isinstance(messages[0], _Opening):
            self._runs[tracked] = _SERVICES[self._name](*messages.pop(0))
        if run := self._runs.get(tracked):
            status = messages.pop() if messages and isinstance(messages[-1], str) else None
            run.log(messages)
            if status:
                self._runs.pop(tracked).close(status)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._note(
                f"Warning: tracking.{self._name} failed, and will lack steps. Training goes on. {brief(error)}"
            )
