"""A Ray Train group inside what Tune has reserved for a trial.

Left alone, Ray Train reserves for itself, and concurrent trials would race for the same free workers.
"""

import asyncio
from concurrent.futures import wait
from typing import Any

import ray
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle

from rayapp.cluster.interface import Result
from rayapp.cluster.trainer import GroupTrainer, RayAttempt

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


class TrialAttempt(RayAttempt[Result]):
    trainer_class = _Trainer
    ray_data = False  # A pipeline takes seconds to start, and all trials' share one coordinator.

    def close(self) -> None:
        """The next group needs the same reservation."""
        self._mailbox.serve.remote(None)
        if not wait([self._fitting], _SHUTDOWN_SECONDS).done:
            raise TimeoutError("The trial's workers did not end.")
