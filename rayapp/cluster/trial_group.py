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
import ray.train
from ray import cloudpickle
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle

from rayapp.cluster.credentials import WithCredentials
from rayapp.cluster.interface import Failure, Worker
from rayapp.cluster.mailbox import Returned, start_mailbox
from rayapp.cluster.placement import Placement
from rayapp.cluster.ray_worker import run_worker
from rayapp.cluster.trainer import GroupTrainer, RayAttempt, start_group

_IDLE_SECONDS = 0.1
_SHUTDOWN_SECONDS = 30


class _Borrowed(DefaultPlacementGroupHandle):
    def shutdown(self) -> None: ...


class _Group(WorkerGroup):
    def _create_placement_group(self, *_: Any) -> _Borrowed:
        return _Borrowed(ray.util.get_current_placement_group())


class _Controller(TrainController):
    worker_group_cls = _Group


class _Trainer(GroupTrainer):
    def run_controller(self, **options: Any) -> Any:
        """In the trial's process, which has nothing else to do, and so without the start of another."""

        async def run() -> Any:
            controller = _Controller(**options)
            await controller.run()
            return controller.get_result()

        return asyncio.run(run())


class StandingGroup:
    """Workers that stay from one trial to the next, with torch imported, until one of them fails."""

    def __init__(self, placement: Placement, scratch_folder: str) -> None:
        self._placement, self._scratch_folder, self._mailbox = placement, scratch_folder, start_mailbox()
        self._fitting: Future[Any] | None = None

    def fit(
        self, function: Callable[[Worker], Any], on_event: Callable[[Any], None], stop: threading.Event
    ) -> tuple[Any, Failure | None]:
        placement, mailbox = self._placement, self._mailbox
        # As bytes, so that the mailbox need not import what the function needs.
        ray.get(mailbox.serve.remote(uuid.uuid4().hex, cloudpickle.dumps(WithCredentials(function))))
        self._fitting = self._fitting or start_group(
            lambda: _serve(placement, mailbox), placement, self._scratch_folder, _Trainer
        )
        attempt: RayAttempt[None] = RayAttempt(mailbox, placement, self._fitting)
        results: dict[int, Any] = {}  # By rank. Only rank 0 has the trial's.
        while not attempt.ended and len(results) < len(placement.nodes):
            for event in attempt.events(stop.is_set()):
                if isinstance(event, Returned):
                    results[event.rank] = event.result
                else:
                    on_event(event)
        if attempt.ended or (results[0] is None and not stop.is_set()):  # The latter after SIGTERM.
            self._dismiss(self._fitting)
        return (None, attempt.failure) if attempt.ended else (results[0], None)

    def _dismiss(self, fitting: Future[Any]) -> None:
        """The next group needs the same reservation."""
        self._mailbox.serve.remote(None)
        if not wait([fitting], _SHUTDOWN_SECONDS).done:
            raise ray.exceptions.GetTimeoutError("The trial's workers did not end.")
        self._fitting = None


def _serve(placement: Placement, mailbox: Any) -> None:
    done = None
    while True:
        attempt, function = ray.get(mailbox.order.remote(done))
        if attempt is None:
            return
        if attempt == done:
            time.sleep(_IDLE_SECONDS)
            continue
        # A pipeline takes seconds to start, and those of all trials would share one coordinator.
        result = run_worker(cloudpickle.loads(function), placement, mailbox, attempt, ray_data=False)
        gc.collect()  # The trial's model.
        mailbox.post.remote(attempt, Returned(ray.train.get_context().get_world_rank(), result))
        done = attempt
