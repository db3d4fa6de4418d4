"""One Ray Train group of a fixed size, as the driver sees it."""

import functools
import itertools
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Generic, Protocol

import ray
import ray.train
from ray.actor import ActorHandle
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.fitter import Result, WorkerFunction
from rayapp.cluster.heartbeat import Heartbeat
from rayapp.cluster.interface import POLL_SECONDS, Failure
from rayapp.cluster.mailbox import WorkerReturned, WorkerStarted
from rayapp.cluster.nodes import on_node, this_node
from rayapp.cluster.placement import Placement
from rayapp.cluster.ray_worker import run_worker
from rayapp.errors import OutOfMemory, brief
from rayapp.runs.events import Event
from rayapp.threads import in_background

_CLOSING_SECONDS = 5


class Launcher(Protocol):
    def __call__(self, function: WorkerFunction[Result], placement: Placement, /) -> "Attempt[Result]": ...


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see a node's other GPUs.


class _NoTorchConfig(BackendConfig):
    """TorchTrainer would have the driver and the controller import torch, which costs seconds each."""

    backend_cls = _SharedGpus


class _AlreadyPlaced(FixedScalingPolicy):
    """Asks the autoscaler for nothing. Ray Train's request would keep GPU nodes for minutes after a killed job."""

    def after_controller_start(self, train_run_context: Any) -> None: ...

    def _maybe_send_resource_request(self) -> None: ...


class GroupTrainer(DataParallelTrainer):
    controller: ActorHandle | None = None

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        return self.run_controller(**options | {"scaling_policy": _AlreadyPlaced(self.scaling_config)})

    def run_controller(self, **options: Any) -> Any:
        """As Ray Train does it, but keeping the handle by which the controller can be ended."""
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()
        actor = ray.remote(
            num_cpus=0, label_selector=on_node(this_node()), runtime_env={"env_vars": variables}
        )
        self.controller = controller = actor(TrainController).remote(**options)
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())

    def _create_default_callbacks(self) -> list[Any]:
        """Leave out the process that frees a dead controller's workers: `close` does, and Ray when the job ends."""
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ != "PlacementGroupCleanerCallback"]


def group_trainer(
    work: Callable[[], Any],
    placement: Placement,
    scratch_folder: str,
    trainer_class: type[GroupTrainer] = GroupTrainer,
) -> GroupTrainer:
    return trainer_class(
        work,
        backend_config=_NoTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=len(placement.nodes),
            use_gpu=placement.kind == "GPU",
            resources_per_worker={placement.kind: placement.per_worker},
            label_selector=list(map(on_node, placement.nodes)),
        ),
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=scratch_folder,  # Checkpoints are the loop's own.
            failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )


class GroupLauncher:
    def __init__(self, mailbox: ActorHandle, scratch_folder: str) -> None:
        self._mailbox, self._scratch_folder = mailbox, scratch_folder
        self._groups: dict[Future[Any], GroupTrainer] = {}

    def __call__(self, function: WorkerFunction[Result], placement: Placement) -> "Attempt[Result]":
        name, prepared, mailbox = uuid.uuid4().hex, WithCredentials(function), self._mailbox
        mailbox.serve.remote(name)
        trainer = group_trainer(
            lambda: run_worker(prepared, placement, mailbox, name, ray_data=True),
            placement,
            self._scratch_folder,
        )
        # In the main thread, Ray Train would answer Ctrl-C by killing the workers before they save.
        group = in_background(trainer.fit)
        self._groups[group] = trainer
        group.add_done_callback(self._groups.pop)
        return Attempt(mailbox, name, placement, group)

    def close(self) -> None:
        """Call before leaving Ray. A thread that still waits for a controller would crash this process afterwards."""
        groups = self._groups.copy()
        for trainer in groups.values():
            if trainer.controller:  # In the background, since the head may be gone.
                in_background(functools.partial(ray.kill, trainer.controller))
        wait(groups, _CLOSING_SECONDS)


class Attempt(Generic[Result]):
    """One run of a function on a group of workers."""

    def __init__(self, mailbox: ActorHandle, name: str, placement: Placement, group: Future[Any]) -> None:
        self.ended = False
        self.result: Result | None = None
        self.failure: Failure | None = None
        self.returned: dict[int, WorkerReturned[Result]] = {}
        self.beats: dict[int, Heartbeat] = {}
        self._mailbox, self._name, self._placement, self._group = mailbox, name, placement, group
        self._started: list[WorkerStarted] = []

    def poll(self, stop: bool) -> list[Event]:
        """Wait briefly, and return what the workers have posted. `stop` asks them to save and return."""
        finished = bool(wait([self._group], POLL_SECONDS).done)
        events: list[Event] = []
        requests = [self._mailbox.collect.remote(stop), self._mailbox.beats.remote([self._name])]
        messages, (self.beats,) = ray.get(requests)
        for message in messages:
            if isinstance(message, WorkerStarted):
                self._started.append(message)
                if len(self._started) == len(self._placement.nodes):
                    events += _describe(self._started)
            elif isinstance(message, WorkerReturned):
                self.returned[message.rank] = message
            elif isinstance(message, Failure):
                # A user's error on one worker makes the others lose their connection to it.
                if self.failure is None or (self.failure.retryable and not message.retryable):
                    self.failure = message
            else:
                events.append(message)
        if finished and (error := self._group.exception()):
            self.failure = self.failure or crash_failure(error, self._placement.kind)
        elif finished and 0 in self.returned:
            self.result = self.returned[0].result
        self.ended = finished or self.failure is not None
        return events

    def close(self) -> None:
        """End the workers at once. Ray Train would first wait for those that are gone."""
        self._mailbox.serve.remote(None)
        if self._started:
            ray.util.remove_placement_group(self._started[0].placement_group)


def crash_failure(error: BaseException, kind: str) -> Failure:
    """Explain a worker that was killed or never started, and so posted no failure."""
    first = next(iter(getattr(error, "worker_failures", {}).values()), error)
    if "low on memory" in str(first):  # Killed by Ray's memory monitor.
        if kind == "CPU":
            return Failure(OutOfMemory(None), retryable=False)
        return Failure(RuntimeError("a node ran out of host memory"), retryable=True)
    if isinstance(first, ray.exceptions.RayActorError) or "actor died" in str(first):
        return Failure(RuntimeError("a worker's process died"), retryable=True)
    return Failure(RuntimeError(brief(first)), retryable=True)


def _describe(started: list[WorkerStarted]) -> list[str]:
    by_host = itertools.groupby(sorted(started, key=lambda one: one.rank), key=lambda one: one.host)
    return [
        f"{host}: {', '.join(f'rank {one.rank} on {one.device}' for one in ranks)}" for host, ranks in by_host
    ]
