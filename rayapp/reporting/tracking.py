"""Send steps to experiment trackers, from the driver. A tracker that fails never contains up training."""

import functools
import importlib.util
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

from rayapp.errors import UserError, brief
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Tracking
from rayapp.reporting.services import SERVICES, MLflowRun, TimedStep, WandBRun
from rayapp.runs.events import Event, StepDone
from rayapp.runs.folder import RunFolder
from rayapp.threads import in_background

_SECONDS_BETWEEN_UPLOADS = 1
_SECONDS_TO_CLOSE = 60


def require_clients(tracking: Tracking) -> None:
    for name, settings in tracking:
        if settings and not importlib.util.find_spec(name):
            raise UserError(f"tracking.{name} needs its client: install rayapp with its [{name}] extra.")


class TrackedRun:
    """One run's steps, queued for each tracker that its recipe names."""

    def __init__(self, recipe: Recipe, run: RunFolder) -> None:
        self.queues = {name: deque[TimedStep]() for name, settings in recipe.tracking if settings}
        self._arguments = recipe, run, run.tracking_id() if self.queues else ""
        self._clients: dict[str, MLflowRun | WandBRun] = {}
        self._status = ""

    def add(self, event: Event) -> None:
        if isinstance(event, StepDone):
            for steps in list(self.queues.values()):
                steps.append((time.time(), event))

    def close(self, status: str) -> None:
        self._status = self._status or status

    def upload(self, name: str) -> None:
        """Send the queued steps to one tracker. Its queue is dropped when the run ends or cannot be opened."""
        status, steps = self._status, self.queues[name]
        try:
            if name not in self._clients:
                self._clients[name] = SERVICES[name](*self._arguments)
            if steps:
                self._clients[name].log([steps.popleft() for _ in range(len(steps))])
            if status:
                self._clients.pop(name).close(status)
        finally:
            if status or name not in self._clients:
                del self.queues[name]


class Trackers:
    """Has one thread for each tracker, since their clients cannot be set up from several at once."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._closing = note, threading.Event()
        self._runs: list[TrackedRun] = []
        self._threads: dict[str, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        for tracked in self._runs:
            tracked.close("paused" if kind in (None, KeyboardInterrupt) else "failed")
        self._closing.set()
        wait(self._threads.values(), _SECONDS_TO_CLOSE)
        for name, thread in self._threads.items():
            if not thread.done():
                self._note(f"Warning: tracking.{name} is not answering, and lacks the last steps.")

    def open(self, recipe: Recipe, run: RunFolder) -> TrackedRun:
        tracked = TrackedRun(recipe, run)
        for name in tracked.queues.keys() - self._threads.keys():
            self._threads[name] = in_background(functools.partial(self._keep_uploading, name))
        self._runs.append(tracked)
        return tracked

    def _keep_uploading(self, name: str) -> None:
        closing = warned = False
        while not closing:
            closing = self._closing.wait(_SECONDS_BETWEEN_UPLOADS)
            for tracked in [one for one in self._runs if name in one.queues]:
                try:
                    tracked.upload(name)
                except Exception as error:  # Each client has errors of its own.
                    if not warned:
                        finding = f"tracking.{name} failed, and will lack steps"
                        self._note(f"Warning: {finding}. Training goes on. {brief(error)}")
                    warned = True
