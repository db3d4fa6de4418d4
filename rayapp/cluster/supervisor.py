"""Keeps a run going: starts workers on the nodes that are there, and again whenever those change.

Growth, preemption and faults all take one path. The workers end, after a checkpoint if they can, and a new
group begins from the newest one. It knows Ray only through `Nodes` and `Attempt`.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, Generic

from rayapp.cluster.interface import Attempt, Failure, Nodes, Result, Survey
from rayapp.cluster.placement import Placement, WorkerRequest, count_workers, place
from rayapp.errors import TooFewWorkers, UserError, brief
from rayapp.runs.events import Saved, Started

POLL_SECONDS = 0.5
# For freed resources to show, and for nodes that were launched together to arrive.
_SETTLING_SECONDS = 3
_REMINDER_SECONDS = 60
_SUSPICIOUS_QUIET_SECONDS = 4
_MISSED_CONNECTIONS = 3
# Short of the most workers, a group trains this many times as long as it took to start before it grows.
_PAYBACK = 4
_STRIKES = 2
_PAUSES_SECONDS = (0, 5, 15, 60, 180, 300)


def wait_for_workers(
    request: WorkerRequest, nodes: Nodes, note: Callable[[str], None], stop: threading.Event
) -> Placement | None:
    """None if asked to stop meanwhile."""
    seen, seen_at = None, time.monotonic()
    remind_at = seen_at + _SETTLING_SECONDS
    try:
        while not stop.is_set():
            survey, now = nodes.survey(request.kind), time.monotonic()
            survey = survey.without(nodes.silent(survey.total))
            placement = place(request, survey.free)
            if placement != seen:
                seen, seen_at = placement, now
            if placement and (
                placement == place(request, survey.total) or now - seen_at >= _SETTLING_SECONDS
            ):
                return placement
            nodes.ask_for(request.kind, request.requested)
            if not placement and now >= remind_at:
                remind_at = now + _REMINDER_SECONDS
                note(_waiting_for(request, survey, bool(nodes.autoscaler)))
            time.sleep(POLL_SECONDS)
        return None
    finally:
        nodes.ask_for(request.kind, 0)


def _waiting_for(request: WorkerRequest, survey: Survey, autoscales: bool) -> str:
    asked = f" Its autoscaler has been asked for {request.requested}." if autoscales else ""
    return (
        f"Waiting for {request.fewest} {request.kind}{'s' * (request.fewest > 1)}: the cluster has "
        f"{sum(survey.total.values())}, of which {sum(survey.free.values())} free.{asked}"
    )


class Supervisor(Generic[Result]):
    def __init__(
        self,
        request: WorkerRequest,
        nodes: Nodes,
        launch: Callable[[Placement], Attempt[Result]],
        on_event: Callable[[Any], None],
        stop: threading.Event,
        max_failures: int,
    ) -> None:
        self._request, self._nodes, self._launch, self._tell, self._stop = (
            request,
            nodes,
            launch,
            on_event,
            stop,
        )
        self._max_failures = max_failures
        self._failures = 0
        """Since the last checkpoint. A lost node is none: on spot machines it is routine."""
        self._strikes: Counter[str] = Counter()
        self._under_notice: set[str] = set()

    def run(self) -> Result | None:
        """None if asked to stop before the end."""
        nodes = self._nodes
        while placement := wait_for_workers(self._request, nodes, self._tell, self._stop):
            with closing(self._launch(placement)) as attempt:
                try:
                    lost = self._watch(attempt, placement)
                finally:
                    nodes.ask_for(placement.kind, 0)
            if attempt.result is not None:
                return attempt.result
            workers, error = len(placement.nodes), attempt.failure and attempt.failure.error
            if isinstance(error, TooFewWorkers) and workers < self._request.requested:
                self._tell(f"The model is too large for {workers} workers.")
                self._request = replace(self._request, fewest=workers + 1)
            elif lost or error:
                self._recover(attempt.failure, lost or self._lost(placement))
        return None

    def _watch(self, attempt: Attempt[Result], placement: Placement) -> set[str]:
        """Until the attempt ends. Returns its lost nodes, if they are why."""
        began = heard_at = reminded_at = time.monotonic()
        growth: _Growth | None = None
        missed: Counter[str] = Counter()
        leaving = False
        while not attempt.ended:
            for event in attempt.events(leaving or self._stop.is_set()):
                heard_at = time.monotonic()
                if isinstance(event, Saved):
                    self._failures = 0
                if isinstance(event, Started):
                    self._nodes.have_trained = True
                    growth = _Growth(self._request, placement, heard_at - began)
                self._tell(event)

            survey, now = self._nodes.survey(self._request.kind), time.monotonic()
            # Workers wait for a vanished machine without an error, so quiet is the only sign.
            silent = self._nodes.silent(placement.held) if now - heard_at > _SUSPICIOUS_QUIET_SECONDS else ()
            missed = Counter({node: missed[node] + 1 for node in silent})
            if lost := {
                node
                for node in placement.held
                if node not in survey.alive or missed[node] >= _MISSED_CONNECTIONS
            }:
                return lost
            if not growth and now - reminded_at > _REMINDER_SECONDS:
                reminded_at = now
                self._tell("The workers are starting and loading the model.")
            if (
                not leaving
                and not attempt.ended
                and (reason := self._reason_to_leave(placement, survey, growth))
            ):
                leaving = True
                self._tell(reason)
        return set()

    def _reason_to_leave(self, placement: Placement, survey: Survey, growth: "_Growth | None") -> str | None:
        if leaving := survey.leaving & placement.held.keys():
            self._under_notice |= leaving
            return f"Saving, as {self._names(leaving)} will be taken away."
        if not growth:
            return None
        request, workers = self._request, len(placement.nodes)
        possible = growth.possible(survey)
        self._nodes.ask_for(request.kind, max(0, request.requested - workers))
        if growth.is_due(possible):
            others = survey.total.keys() - placement.held.keys()
            if (possible := growth.possible(survey.without(self._nodes.silent(others)))) > workers:
                return f"Saving, to go on with {possible} workers in place of {workers}."
        return None

    def _lost(self, placement: Placement) -> set[str]:
        survey = self._nodes.survey(self._request.kind)
        gone = {node for node in placement.held if node not in survey.alive or node in survey.leaving}
        return gone or self._nodes.silent(placement.held)

    def _recover(self, failure: Failure | None, lost: set[str]) -> None:
        if failure and failure.node and self._nodes.have_trained:
            self._strike(failure.node)
            failure = failure._replace(retryable=True)
        # What else a worker raises when its peer vanishes cannot be told from a bug, except by the lost node.
        if failure and not failure.retryable and (isinstance(failure.error, UserError) or not lost):
            raise failure.error
        if unannounced := lost - self._under_notice:
            self._tell(f"Lost {self._names(unannounced)}. Going on from the last checkpoint.")
        if lost:
            return
        assert failure
        cause = brief(failure.error).rstrip(".")
        if self._failures >= self._max_failures:
            raise UserError(
                f"Giving up after {self._failures + 1} failures without a new checkpoint (cluster.max_failures). "
                f"Running the same command again resumes. The last failure: {cause}."
            )
        pause = _PAUSES_SECONDS[min(self._failures, len(_PAUSES_SECONDS) - 1)]
        self._failures += 1
        self._tell(f"The workers failed: {cause}. Trying again{f' in {pause} s' if pause else ''}.")
        self._stop.wait(pause)

    def _strike(self, node: str) -> None:
        self._strikes[node] += 1
        if self._strikes[node] >= _STRIKES:
            self._tell(f"Leaving out {self._names({node})} for now, as its GPU keeps failing.")
            self._nodes.shun(node)

    def _names(self, nodes: set[str]) -> str:
        return f"the node{'s' * (len(nodes) > 1)} {', '.join(map(self._nodes.name, sorted(nodes)))}"


class _Growth:
    """When more workers are worth a restart."""

    def __init__(self, request: WorkerRequest, placement: Placement, start_up_seconds: float) -> None:
        self._request, self._placement = request, placement
        self._seen, self._seen_at = len(placement.nodes), time.monotonic()
        self._paid_back_at = self._seen_at + _PAYBACK * start_up_seconds

    def possible(self, survey: Survey) -> int:
        held = self._placement.held
        room = {node: min(total, survey.free[node] + held[node]) for node, total in survey.total.items()}
        return count_workers(self._request, room)

    def is_due(self, possible: int) -> bool:
        now, workers = time.monotonic(), len(self._placement.nodes)
        if possible != self._seen:
            self._seen, self._seen_at = possible, now
        worth_it = possible >= min(self._request.requested, 1.5 * workers) or now >= self._paid_back_at
        return possible > workers and worth_it and now - self._seen_at >= _SETTLING_SECONDS
