"""One Ray Tune trial, from the inside. Its process is kept for the next, with torch already imported."""

import functools
import gc
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray
import ray.tune
from ray._private.state import state

from rayapp import storage
from rayapp.cluster.devices import number_as_nvml_does, threads_for
from rayapp.cluster.interface import Failure, Job, Result, Worker
from rayapp.cluster.local import OnlyWorker
from rayapp.cluster.nodes import this_node
from rayapp.cluster.placement import Placement, Slots
from rayapp.cluster.ray_worker import failure_of, own_device
from rayapp.cluster.storage_check import StorageCheck, check_once
from rayapp.cluster.supervisor import POLL_SECONDS
from rayapp.cluster.trial_group import StandingGroup
from rayapp.runs.events import EpochDone, StepDone
from rayapp.threads import OneThread


class News(NamedTuple):
    events: list[Any]
    ended: bool
    result: Any
    failure: Failure | None


class TrialActor(ray.tune.Trainable):
    """The job runs in a thread, and each of Tune's steps passes on what has happened meanwhile.

    A trial is never stopped from outside, which would leave its workers running: it is asked to, and ends.
    """

    def setup(self, config: dict[str, Any]) -> None:
        number_as_nvml_does()
        storage.wait_out_faults()
        table = ray.util.placement_group_table(ray.util.get_current_placement_group())
        self._nodes = tuple(node for _, node in sorted(table["bundles_to_node_id"].items()))
        self._stop, self._changed = threading.Event(), threading.Condition()
        self._events: list[Any] = []
        self._thread = OneThread()  # The allocator would keep each new thread's memory.
        self._share: _Share | None = None
        self._scores_posted = self._scores_sent = self._scores_heard = 0
        self._leaving = self._retired = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_leaving", True))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def begin(self, job: Job, slots: Slots, storage_check: StorageCheck | None) -> None:
        self._stop.clear()
        placement = Placement(self._nodes, slots.kind, slots.each)
        share = self._share = self._share or _Share(placement, storage_check, self.logdir)
        # The previous outcome's traceback may hold that trial's model.
        self._outcome: Future[tuple[Any, Failure | None]] = Future()
        self._outcome = self._thread.submit(lambda: self._run(job, share))
        self._outcome.add_done_callback(lambda _: self._wake())

    def halt(self) -> None:
        self._stop.set()

    def step(self) -> dict[str, Any]:
        if self._retired:
            raise RuntimeError("Retired.")  # Tune then gives up this process and its reservation.
        if self._leaving or state.get_draining_nodes().keys() & self._nodes:
            self._leaving = True
            self._stop.set()
        with self._changed:
            self._scores_heard = self._scores_sent
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._scores_posted > self._scores_sent or self._outcome.done(), POLL_SECONDS
            )
            ended, self._scores_sent = self._outcome.done(), self._scores_posted
            events, self._events = self._events, []
        result, failure = self._outcome.result() if ended else (None, None)
        self._retired = ended and (self._leaving or bool(failure and (failure.retryable or failure.node)))
        # As bytes, since Tune copies, flattens and logs whatever it can look into.
        news = pickle.dumps(News(events, ended, result, failure))
        return {"news": news, "done": ended and not self._retired}

    def _run(self, job: Job, share: "_Share") -> tuple[Any, Failure | None]:
        gc.collect()  # The previous trial's model.
        try:
            return job(share, self._post, self._stop), None
        except _GroupFailed as failed:
            return None, failed.failure
        except Exception as error:
            traceback.print_exc()
            return None, failure_of(error, this_node())

    def _post(self, event: Any) -> None:
        """After a score it waits for the verdict, so that a poor trial goes no further."""
        with self._changed:
            self._events.append(event)
            if isinstance(event, EpochDone) or (
                isinstance(event, StepDone) and event.validation_loss_by_source
            ):
                self._scores_posted += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._scores_heard >= self._scores_posted)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class _GroupFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Share:
    """What Tune has reserved for a trial. One worker needs no group, and is this process."""

    def __init__(self, placement: Placement, storage_check: StorageCheck | None, scratch_folder: str) -> None:
        self._placement, self._storage_check = placement, storage_check
        self._group = StandingGroup(placement, scratch_folder) if len(placement.nodes) > 1 else None

    def fit(
        self,
        function: Callable[[Worker], Result | None],
        on_event: Callable[[Any], None],
        stop: threading.Event,
        inputs: Sequence[str] = (),
    ) -> Result | None:
        checked = functools.partial(_after_check, self._storage_check, function)
        if not self._group:
            with ExitStack() as cleanup:
                threads = threads_for(self._placement.kind, self._placement.each, 1)
                return checked(OnlyWorker(own_device(), threads, on_event, stop, cleanup))
        result, failure = self._group.fit(checked, on_event, stop)
        if failure:
            raise _GroupFailed(failure) if failure.retryable or failure.node else failure.error
        return result


def _after_check(
    storage_check: StorageCheck | None, function: Callable[[Worker], Result], worker: Worker
) -> Result:
    if storage_check:  # Its node may have joined since the others were checked.
        check_once(storage_check)
    return function(worker)
