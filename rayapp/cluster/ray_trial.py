"""What runs in the process of a Ray Tune trial. The process is kept for the next, with torch already imported."""

import functools
import gc
import pickle
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple

import ray
import ray.tune
from ray._private.state import state
from ray.actor import ActorHandle

from rayapp import storage
from rayapp.cluster.devices import number_as_nvml_does, threads_for
from rayapp.cluster.fitter import Fitter, Result, Runner, WorkerFunction
from rayapp.cluster.heartbeat import heartbeats
from rayapp.cluster.interface import POLL_SECONDS, Failure, TrialFunction
from rayapp.cluster.local import run_here
from rayapp.cluster.nodes import this_node
from rayapp.cluster.placement import Placement, TrialSlots
from rayapp.cluster.ray_worker import assigned_device, failure_of, host_name
from rayapp.cluster.storage_check import StorageCheck, check_once
from rayapp.cluster.trial_group import GroupFailed, PersistentGroup
from rayapp.runs.events import EpochDone, Event, EventHandler, StepDone
from rayapp.threads import OneThread
from rayapp.training.worker import Worker


class TrialUpdate(NamedTuple, Generic[Result]):
    events: list[Event]
    ended: bool
    result: Result | None
    failure: Failure | None


class TrialActor(ray.tune.Trainable):
    """The job runs in a thread, and each of Tune's steps passes on what has happened meanwhile.

    A trial is never stopped from outside, which would leave its workers running: it is asked to, and ends.
    """

    def setup(self, config: dict[str, Any]) -> None:
        number_as_nvml_does()
        storage.enable_retries()
        table = ray.util.placement_group_table(ray.util.get_current_placement_group())
        self._nodes = tuple(node for _, node in sorted(table["bundles_to_node_id"].items()))
        self._stop, self._urgent = threading.Event(), threading.Event()
        self._posted: queue.Queue[Event] = queue.Queue()
        self._sent: list[Event] = []
        self._thread = OneThread()  # The allocator would keep each new thread's memory.
        self._fitter: _TrialFitter | None = None
        self._preempted = self._retired = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_preempted", True))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def begin(
        self,
        job: TrialFunction[object],
        slots: TrialSlots,
        storage_check: StorageCheck,
        mailbox: ActorHandle,
        trial_id: str,
    ) -> None:
        """The trial's heartbeats go to `mailbox`, since a frozen process takes none of Tune's steps."""
        self._stop.clear()
        placement = Placement(self._nodes, slots.kind, slots.per_worker)
        fitter = self._fitter = self._fitter or _TrialFitter(placement, storage_check, self.logdir)
        fitter.send_beats = functools.partial(mailbox.beat.remote, trial_id)
        # The previous outcome's traceback may hold that trial's model.
        self._outcome: Future[tuple[object, Failure | None]] = Future()
        self._outcome = self._thread.submit(lambda: self._run(job, fitter))
        self._outcome.add_done_callback(lambda _: self._urgent.set())

    def request_stop(self) -> None:
        self._stop.set()

    def step(self) -> dict[str, Any]:
        if self._retired:
            raise RuntimeError("Retired.")  # Tune then gives up this process and its reservation.
        if self._preempted or state.get_draining_nodes().keys() & self._nodes:
            self._preempted = True
            self._stop.set()
        for _ in self._sent:  # Tune asks for a step only when the search has seen the one before.
            self._posted.task_done()
        self._urgent.wait(POLL_SECONDS)
        self._urgent.clear()
        ended = self._outcome.done()
        self._sent = [self._posted.get() for _ in range(self._posted.qsize())]
        result, failure = self._outcome.result() if ended else (None, None)
        self._retired = ended and (self._preempted or bool(failure and (failure.retryable or failure.node)))
        # As bytes, since Tune copies, flattens and logs whatever it can look into.
        update = pickle.dumps(TrialUpdate(self._sent, ended, result, failure))
        return {"update": update, "done": ended and not self._retired}

    def _run(
        self, job: TrialFunction[Result], fitter: "_TrialFitter"
    ) -> tuple[Result | None, Failure | None]:
        gc.collect()  # Frees the previous trial's model.
        try:
            return job(fitter, self._post, self._stop), None
        except GroupFailed as failed:
            return None, failed.failure
        except Exception as error:
            traceback.print_exc()
            return None, failure_of(error, this_node())

    def _post(self, event: Event) -> None:
        """After a score, wait until the search has seen it, so that a poor trial goes no further."""
        self._posted.put(event)
        if isinstance(event, EpochDone) or (isinstance(event, StepDone) and event.validation_loss_by_source):
            self._urgent.set()
            self._posted.join()


class _TrialFitter(Fitter):
    """Trains on what Tune has reserved for a trial. A single worker needs no group, and is this process."""

    send_beats: Callable[..., object]

    def __init__(self, placement: Placement, storage_check: StorageCheck, scratch_folder: str) -> None:
        self._placement, self._storage_check = placement, storage_check
        self._group = PersistentGroup(placement, scratch_folder) if len(placement.nodes) > 1 else None

    def runner(self, on_event: EventHandler, stop: threading.Event, inputs: Sequence[str]) -> Runner:
        if self._group:
            run = functools.partial(self._group.run_once, on_event, self.send_beats, stop)
        else:
            run = functools.partial(self._run_here, on_event, stop)
        return lambda function: run(functools.partial(_after_check, self._storage_check, function))

    def _run_here(
        self, on_event: EventHandler, stop: threading.Event, function: WorkerFunction[Result]
    ) -> Result | None:
        threads = threads_for(self._placement.kind, self._placement.per_worker, 1)
        with heartbeats(self.send_beats, 0, 1, this_node(), host_name()):
            return run_here(assigned_device(), threads, on_event, stop, function)


def _after_check(
    storage_check: StorageCheck, function: WorkerFunction[Result], worker: Worker
) -> Result | None:
    check_once(storage_check)  # Its node may have joined since the others were checked.
    return function(worker)
