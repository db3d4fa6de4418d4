"""How long each phase of a run may go without progress, given how long it has taken so far."""

from collections import Counter
from typing import NamedTuple

from rayapp.runs.activity import Phase

_MINUTE, _HOUR = 60.0, 3600.0
_MARGIN = 3
_WHILE_UNKNOWN = {Phase.FIRST_STEP: 15 * _MINUTE, Phase.VALIDATION: 15 * _MINUTE, Phase.CHECKPOINT: 2 * _HOUR}
# These depend on downloads and stores, whose past says little.
_LEAST = {Phase.STARTING: 2 * _HOUR, Phase.CHECKPOINT: 10 * _MINUTE, Phase.FINISHING: 48 * _HOUR}
_FEW_STEPS = 4
# A step that was slow once is remembered for an hour, or for this many times its length.
_REMEMBERED = 100
_STEPS_TO_BE_PAST = 3


class _Duration(NamedTuple):
    phase: Phase
    seconds: float
    workers: int
    forgotten_at: float


class Pace:
    """It lasts from one group of workers to the next."""

    def __init__(self, least_seconds: float) -> None:
        self._least, self._clock = least_seconds, 0.0
        self._durations: list[_Duration] = []
        self.known: set[Phase] = set()
        """The phases that have been finished once."""
        self._hangs: Counter[Phase] = Counter()
        self._hung_at, self._seen_past = 0, set[int]()

    def record(self, phase: Phase, step: int, seconds: float, workers: int) -> None:
        self._clock += seconds
        self._durations = [one for one in self._durations if one.forgotten_at > self._clock]
        if seconds > self._least / 10:
            remembered = max(_HOUR, _REMEMBERED * seconds) if phase == Phase.STEP else float("inf")
            self._durations.append(_Duration(phase, seconds, workers, self._clock + remembered))
        # Several, as the last step that a silent worker reported may be a little before the one that it hung in.
        if self._hangs and step > self._hung_at:
            self._seen_past.add(step)
            if len(self._seen_past) > _STEPS_TO_BE_PAST:
                self._hangs.clear()

    def record_hang(self, phase: Phase, step: int) -> None:
        """It may only have been slow, so it gets longer each time until the run is past it."""
        self._hangs[_kind(phase)] += 1
        self._hung_at, self._seen_past = step, set()

    def limit(self, phase: Phase, workers: int, steps_taken: float) -> float:
        """`steps_taken` is by the present group."""
        guides, least = {phase}, _LEAST.get(phase, 0)
        if phase == Phase.FIRST_STEP or (phase == Phase.STEP and steps_taken <= _FEW_STEPS):
            guides = {Phase.FIRST_STEP, Phase.STEP}
        if phase == Phase.FIRST_STEP:
            least = _MARGIN * self._least  # It waits for the first batch, and caches are cold.
        if phase not in self.known:
            least = max(least, _WHILE_UNKNOWN.get(phase, 0))
        usual = (
            one.seconds * max(1, one.workers / workers) for one in self._durations if one.phase in guides
        )
        return max(self._least, least, _MARGIN * max(usual, default=0)) * _MARGIN ** self._hangs[_kind(phase)]


def _kind(phase: Phase) -> Phase:
    """A step that hung may be the first after the restart."""
    return Phase.STEP if phase == Phase.FIRST_STEP else phase
