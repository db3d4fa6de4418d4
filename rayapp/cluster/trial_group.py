"""A Ray Train group inside what Tune has reserved for a trial.

Left alone, Ray Train reserves for itself, and concurrent trials would race for the same free workers.
"""

import asyncio
import gc
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray import cloudpickle
from ray.actor import ActorHandle
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle

from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.fitter import Result, WorkerFunction
from rayapp.cluster.interface import Failure
from rayapp.cluster.mailbox import start_mailbox
from rayapp.cluster.placement import Placement
from rayapp.cluster.ray_train import Attempt, GroupTrainer, group_trainer
from rayapp.cluster.ray_worker import run_worker
from rayapp.runs.events import EventHandler
from rayapp.threads import in_background

_IDLE_SECONDS = 0.1
_SHUTDOWN_SECONDS = 30


class _BorrowedPlacementGroup(DefaultPlacementGroupHandle):
    def shutdown(self) -> None: ...


class _Group(WorkerGroup):
    def _create_placement_group(self, *_: Any) -> _BorrowedPlacementGroup:
        return _BorrowedPlacementGroup(ray.util.get_current_placement_group())


class _Controller(TrainController):
    worker_group_cls = _Group


class _Trainer(GroupTrainer):
    def run_controller(self, **options: Any) -> Any:
        """Run it in the trial's process, which is idle anyway, and save the start of another."""

        async def run() -> Any:
            controller = _Controller(**options)
            await controller.run()
            return controller.get_result()

        return asyncio.run(run())


class GroupFailed(Exception):
    """The machines caused it, so the sweep decides where the trial runs again."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class PersistentGroup:
    """Workers that stay from one trial to the next, with torch imported, until one of them fails."""

    def __init__(self, placement: Placement, scratch_folder: str) -> None:
        self._placement, self._scratch_folder, self._mailbox = placement, scratch_folder, start_mailbox()
        self._group: Future[Any] | None = None

    def run_once(
        self,
        on_event: EventHandler,
        send_beats: Callable[..., object],
        stop: threading.Event,
        function: WorkerFunction[Result],
    ) -> Result | None:
        placement, mailbox, name = self._placement, self._mailbox, uuid.uuid4().hex
        # As bytes, so that the mailbox need not import what the function needs.
        ray.get(mailbox.serve.remote(name, cloudpickle.dumps(WithCredentials(function))))
        if not self._group:
            trainer = group_trainer(
                lambda: _serve(placement, mailbox), placement, self._scratch_folder, _Trainer
            )
            self._group = in_background(trainer.fit)
        attempt = Attempt[Result](mailbox, name, placement, self._group)
        while not attempt.ended and len(attempt.returned) < len(placement.nodes):
            events = attempt.poll(stop.is_set())
            send_beats(*attempt.beats.values())
            for event in events:
                on_event(event)
        result = None if attempt.ended else attempt.returned[0].result
        if attempt.ended or (result is None and not stop.is_set()):  # The latter after SIGTERM.
            self._shut_down(self._group)
        if failure := attempt.failure:
            raise GroupFailed(failure) if failure.retryable or failure.node else failure.error
        return result

    def _shut_down(self, group: Future[Any]) -> None:
        """Wait for the workers to end, since the next group needs the same reservation."""
        self._mailbox.serve.remote(None)
        if not wait([group], _SHUTDOWN_SECONDS).done:
            raise ray.exceptions.GetTimeoutError("The trial's workers did not end.")
        self._group = None


def _serve(placement: Placement, mailbox: ActorHandle) -> None:
    done = None
    while True:
        attempt, function = ray.get(mailbox.fetch.remote(done))
        if attempt is None:
            return
        if attempt == done:
            time.sleep(_IDLE_SECONDS)
            continue
        # A pipeline takes seconds to start, and those of all trials would share one coordinator.
        run_worker(cloudpickle.loads(function), placement, mailbox, attempt, ray_data=False)
        gc.collect()  # Frees the trial's model.
        done = attempt
