"""Deciding from their heartbeats that a run's workers hang. It is the same on Ray, in a trial and with `--local`."""

import math
from collections.abc import Callable, Collection, Mapping

from rayapp.cluster.hangs import Findings, Hang, duration, during, explain, holding_up, position
from rayapp.cluster.heartbeat import Heartbeat
from rayapp.cluster.pace import Pace
from rayapp.cluster.slow_nodes import SlowNodes
from rayapp.runs.activity import Phase

Examiner = Callable[[Mapping[int, Heartbeat], Collection[int], bool], Findings]
"""Looks at the nodes and the silent ranks. It ends those that are stopped, or with the flag all silent ones."""

# A longer gap between two checks means that the watcher itself was suspended, perhaps with its workers.
_LONGEST_TICK_SECONDS = 5
_LONGEST_EXCUSE_SECONDS = 1800
_UNHEARD_SECONDS = 600
_NOTE_SECONDS = 300


class Watchdog:
    def __init__(
        self, hang_seconds: float | None, object_store: bool, examine: Examiner, note: Callable[[str], None]
    ) -> None:
        """`object_store` says whether batches may come from one."""
        self._least = hang_seconds or math.inf
        self._object_store, self._examine, self._note = object_store, examine, note
        self._pace = Pace(self._least)
        self.reset()

    def reset(self) -> None:
        """Call before each new group of workers."""
        self.limit = math.inf
        """The seconds without progress that the present phase is allowed."""
        self._slow_nodes = SlowNodes(self._note)
        self._beats: Mapping[int, Heartbeat] = {}
        self._silence: dict[int, float] = {}
        self._now, self._position, self._first_step = 0.0, (0, Phase.STARTING), math.inf
        self._in_position = self._quiet = self._excused = 0.0
        self._since_examined, self._noted = math.inf, False

    def check(self, beats: Mapping[int, Heartbeat], now: float) -> Hang | None:
        """Call every second or so, with each rank's latest heartbeat."""
        if not beats:
            return None
        # The worker that is furthest behind says what the group is doing, since the others wait for it.
        behind = min(beats.values(), key=position)
        self._advance(beats, behind, min(now - self._now, _LONGEST_TICK_SECONDS) if self._beats else 0)
        self._beats, self._now = dict(beats), now
        self.limit = self._pace.limit(behind.phase, behind.workers, behind.step - self._first_step)
        if len(beats) == behind.workers:
            self._slow_nodes.check(beats)
        else:
            self.limit = max(self._least, _UNHEARD_SECONDS)
        hang = self._hang(beats, behind)
        if not (hang or self._noted) and self._quiet + self._excused >= _NOTE_SECONDS:
            self._noted = True
            self._note_long_wait(next(iter(holding_up(beats)), behind))
        return hang

    def _advance(self, beats: Mapping[int, Heartbeat], behind: Heartbeat, seconds: float) -> None:
        before = self._beats
        self._silence = {
            rank: self._silence[rank] + seconds if rank in before and beat.sent == before[rank].sent else 0
            for rank, beat in beats.items()
        }
        self._since_examined += seconds
        if any(map(self._is_excused, beats.values())) and self._excused < _LONGEST_EXCUSE_SECONDS:
            self._excused += seconds
        else:
            self._quiet += seconds
            self._in_position += seconds
        if any(rank not in before or beat.progress != before[rank].progress for rank, beat in beats.items()):
            self._quiet, self._excused, self._noted = 0, 0, False
        if position(behind) != self._position:
            step, phase = self._position
            self._pace.record(phase, step, self._in_position, behind.workers)
            self._pace.known |= behind.finished
            self._position, self._in_position = position(behind), 0
            if behind.phase != Phase.STARTING:
                self._first_step = min(self._first_step, behind.step)

    def _is_excused(self, beat: Heartbeat) -> bool:
        """Compiling may come at any step, and a request to a store has time-outs and retries of its own."""
        stall = beat.stall
        return bool(stall and (stall.compiling or stall.in_request or (stall.reading and self._object_store)))

    def _hang(self, beats: Mapping[int, Heartbeat], behind: Heartbeat) -> Hang | None:
        overdue, silence = self._quiet >= self.limit, max(self._silence.values())
        all_wait = self._quiet >= self._least and all(
            one.stall and one.stall.waiting for one in beats.values()
        )
        # A stopped process or a silent link is no slow phase, and need not wait for the phase's limit.
        if not (overdue or ((silence >= self._least or all_wait) and self._since_examined >= self._least)):
            return None
        self._since_examined = 0
        silent = {rank for rank, seconds in self._silence.items() if seconds >= self._least / 2}
        findings = self._examine(beats, silent, overdue)
        certain = findings.stopped or (findings.silent_links and (all_wait or overdue))
        if not (certain or overdue):
            return None
        if not certain:
            self._pace.record_hang(behind.phase, behind.step)
        return explain(beats, silent, findings, silence if silent else self._quiet)

    def _note_long_wait(self, beat: Heartbeat) -> None:
        if beat.stall:
            self._note(
                f"Worker {beat.rank} on {beat.process.host} has spent {duration(_NOTE_SECONDS)} {during(beat)}. "
                f"It is {beat.stall.place}."
            )
