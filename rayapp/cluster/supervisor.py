"""Starts a group of workers on the nodes that are there, watches it, and decides whether it must start again.

Growth, preemption and failures all take one path: the workers end, after a checkpoint if they can, and a new
group begins from the newest one.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rayapp.cluster.fitter import Restart, Result, WorkerFunction
from rayapp.cluster.hangs import Hang
from rayapp.cluster.interface import POLL_SECONDS, Failure
from rayapp.cluster.placement import NodeStatus, Placement, WorkerRequest, count_workers, place, plural
from rayapp.cluster.watchdog import Watchdog
from rayapp.errors import TooFewWorkers, UserError, brief
from rayapp.runs.events import EventHandler, Fault, Saved, Started

if TYPE_CHECKING:
    from rayapp.cluster.nodes import Nodes
    from rayapp.cluster.ray_train import Attempt, Launcher

# For freed resources to show, and for nodes that were launched together to arrive.
_SETTLING_SECONDS = 3
_REMINDER_SECONDS = 60
_SUSPICIOUS_QUIET_SECONDS = 4
_MISSED_CONNECTIONS = 3
# Short of the most workers, a group trains this many times as long as it took to start before it grows.
_PAYBACK = 4
_FAILURES_TO_EXCLUDE_NODE = 2
_BACKOFF_SECONDS = (0, 5, 15, 60, 180, 300)


def wait_for_workers(
    request: WorkerRequest, nodes: "Nodes", note: Callable[[str], None], stop: threading.Event
) -> Placement | None:
    """Wait until the workers fit, and return where. Return None if `stop` is set first."""
    seen, seen_at = None, time.monotonic()
    remind_at = seen_at + _SETTLING_SECONDS
    try:
        while not stop.is_set():
            status, now = nodes.status(request.kind), time.monotonic()
            status = status.without(nodes.unreachable(status.total))
            placement = place(request, status.free)
            if placement != seen:
                seen, seen_at = placement, now
            if placement and (
                placement == place(request, status.total) or now - seen_at >= _SETTLING_SECONDS
            ):
                return placement
            nodes.request(request.kind, request.requested)
            if not placement and now >= remind_at:
                remind_at = now + _REMINDER_SECONDS
                asked = f" Its autoscaler has been asked for {request.requested}." if nodes.autoscaler else ""
                note(
                    f"Waiting for {plural(request.min_workers, request.kind)}: the cluster has "
                    f"{sum(status.total.values())}, of which {sum(status.free.values())} free.{asked}"
                )
            time.sleep(POLL_SECONDS)
        return None
    finally:
        nodes.request(request.kind, 0)


@dataclass
class Supervisor:
    request: WorkerRequest
    nodes: "Nodes"
    launch: "Launcher"
    on_event: EventHandler
    stop: threading.Event
    max_failures: int
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self._failures = 0
        """Since the last checkpoint. A lost node does not count: on spot machines it is routine."""
        self._failures_by_node: Counter[str] = Counter()
        self._hangs_by_node: Counter[str] = Counter()
        """Since the last checkpoint."""
        self._preempted: set[str] = set()

    def run_once(self, function: WorkerFunction[Result]) -> Result | None:
        """Return the group's result, or None after a stop. Raise Restart if another group should go on."""
        if not (placement := wait_for_workers(self.request, self.nodes, self.on_event, self.stop)):
            return None
        with closing(self.launch(function, placement)) as attempt:
            try:
                lost = self._watch(attempt, placement)
            finally:
                self.nodes.request(placement.kind, 0)
        if attempt.result is not None:
            return attempt.result
        workers, error = len(placement.nodes), attempt.failure and attempt.failure.error
        if isinstance(error, TooFewWorkers) and workers < self.request.requested:
            self.on_event(f"The model is too large for {workers} workers.")
            self.request = replace(self.request, min_workers=workers + self.request.group)
        elif lost or error:
            self._handle_failure(attempt.failure, lost or self._lost_nodes(placement))
        raise Restart

    def _watch(self, attempt: "Attempt[Result]", placement: Placement) -> set[str]:
        """Forward the attempt's events until it ends or loses nodes. Return those nodes."""
        began = last_event_at = reminded_at = time.monotonic()
        growth: _GrowthPolicy | None = None
        missed: Counter[str] = Counter()
        restarting, own = False, set(placement.nodes)
        self.watchdog.reset()
        while not attempt.ended:
            for event in attempt.poll(restarting or self.stop.is_set()):
                last_event_at = time.monotonic()
                if isinstance(event, Saved):
                    self._failures = 0
                    self._hangs_by_node.clear()
                if isinstance(event, Started):
                    self.nodes.training_began = True
                    growth = _GrowthPolicy(self.request, placement, last_event_at - began)
                self.on_event(event)

            status, now = self.nodes.status(placement.kind), time.monotonic()
            # Workers wait for a vanished machine without an error, so quiet is the only sign.
            silent = self.nodes.unreachable(own) if now - last_event_at > _SUSPICIOUS_QUIET_SECONDS else ()
            missed = Counter({node: missed[node] + 1 for node in silent})
            if lost := (own - status.alive) | {node for node in own if missed[node] >= _MISSED_CONNECTIONS}:
                return lost
            if not attempt.ended and (hang := self.watchdog.check(attempt.beats, now)):
                attempt.failure = Failure(hang, retryable=True)
                break
            if not growth and now - reminded_at > _REMINDER_SECONDS:
                reminded_at = now
                self.on_event("The workers are starting and loading the model.")
            if not (restarting or attempt.ended) and (reason := self._why_restart(placement, status, growth)):
                restarting = True
                self.on_event(reason)
        return set()

    def _why_restart(
        self, placement: Placement, status: NodeStatus, growth: "_GrowthPolicy | None"
    ) -> str | None:
        if draining := status.draining & set(placement.nodes):
            self._preempted |= draining
            return f"Saving, as {self._names(draining)} will be taken away."
        if not growth:
            return None
        workers = len(placement.nodes)
        self.nodes.request(placement.kind, max(0, self.request.requested - workers))
        if growth.is_due(status):
            unreachable = self.nodes.unreachable(status.total.keys() - placement.nodes)
            if (possible := growth.possible_workers(status.without(unreachable))) > workers:
                return f"Saving, to go on with {possible} workers in place of {workers}."
        return None

    def _lost_nodes(self, placement: Placement) -> set[str]:
        status, own = self.nodes.status(placement.kind), set(placement.nodes)
        return (own - status.alive) | (own & status.draining) or self.nodes.unreachable(own)

    def _handle_failure(self, failure: Failure | None, lost: set[str]) -> None:
        """Raise the failure unless another attempt may succeed. Back off if failures repeat."""
        if failure and failure.node and self.nodes.training_began:
            self._failures_by_node[failure.node] += 1
            if self._failures_by_node[failure.node] >= _FAILURES_TO_EXCLUDE_NODE:
                self.on_event(f"Leaving out {self._names({failure.node})} for now, as its GPU keeps failing.")
                self.nodes.exclude(failure.node)
            failure = failure._replace(retryable=True)
        # What else a worker raises when its peer vanishes cannot be told from a bug, except by the lost node.
        if failure and not failure.retryable and (isinstance(failure.error, UserError) or not lost):
            raise failure.error
        if unannounced := lost - self._preempted:
            self.on_event(Fault(f"Lost {self._names(unannounced)}. Going on from the last checkpoint."))
        if lost:
            return
        assert failure
        hang = failure.error if isinstance(failure.error, Hang) else None
        cause = (str(hang) if hang else brief(failure.error)).rstrip(".")
        if self._failures >= self.max_failures:
            raise UserError(
                f"Giving up after {self._failures + 1} failures without a new checkpoint (cluster.max_failures). "
                f"Running the same command again resumes. The last failure: {cause}."
                + " If it was only slow, raise cluster.hang_seconds."
                * bool(hang and not hang.link)
            )
        pause = _BACKOFF_SECONDS[min(self._failures, len(_BACKOFF_SECONDS) - 1)]
        self._failures += 1
        when = f" in {pause} s" if pause else ""
        if hang:
            self.on_event(
                Fault(f"{cause}. Replacing the workers{when}, and going on from the last checkpoint.")
            )
            self._avoid_cause(hang)
        else:
            self.on_event(Fault(f"The workers failed: {cause}. Trying again{when}."))
        self.stop.wait(pause)

    def _avoid_cause(self, hang: Hang) -> None:
        if hang.link:
            self.on_event(f"Leaving out {self._names({hang.link[0]})} until its link is back.")
            self.nodes.exclude_until_linked(*hang.link)
        elif len(hang.nodes) == 1:
            (node,) = hang.nodes
            self._hangs_by_node[node] += 1
            # The user's code may be the cause, so the run is never left waiting for want of this node.
            others = self.nodes.status(self.request.kind).without({node}).total
            if self._hangs_by_node[node] >= _FAILURES_TO_EXCLUDE_NODE and place(self.request, others):
                self.on_event(f"Leaving out {self._names({node})} for now, as its workers keep hanging.")
                self.nodes.exclude(node)

    def _names(self, nodes: set[str]) -> str:
        return f"the node{'s' * (len(nodes) > 1)} {', '.join(map(self.nodes.name, sorted(nodes)))}"


class _GrowthPolicy:
    """Decides when more workers are worth a restart."""

    def __init__(self, request: WorkerRequest, placement: Placement, start_up_seconds: float) -> None:
        self._request, self._placement = request, placement
        self._seen, self._seen_at = len(placement.nodes), time.monotonic()
        self._paid_back_at = self._seen_at + _PAYBACK * start_up_seconds

    def possible_workers(self, status: NodeStatus) -> int:
        own = self._placement.reserved
        usable = {node: min(total, status.free[node] + own[node]) for node, total in status.total.items()}
        return count_workers(self._request, usable)

    def is_due(self, status: NodeStatus) -> bool:
        now, workers, possible = time.monotonic(), len(self._placement.nodes), self.possible_workers(status)
        if possible != self._seen:
            self._seen, self._seen_at = possible, now
        worth_it = possible >= min(self._request.requested, 1.5 * workers) or now >= self._paid_back_at
        return possible > workers and worth_it and now - self._seen_at >= _SETTLING_SECONDS
