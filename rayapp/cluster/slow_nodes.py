"""Naming a node whose workers compute steadily more slowly than the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from statistics import median_low

from rayapp.cluster.heartbeat import Heartbeat
from rayapp.runs.activity import Phase

_WINDOW_SECONDS, _WINDOW_STEPS = 5, 3
_WINDOWS = 3
_SLOWER = 1.3
_SHARE_OF_TIME = 0.07
# Rank 0 loses a few milliseconds of each step to the threads that write its files.
_LEAST_SECONDS = 0.02


class SlowNodes:
    """Compares the forward passes of one group's workers, window by window."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._first: Mapping[int, Heartbeat] = {}
        self._slow_windows: Counter[int] = Counter()
        self._named: set[int] = set()

    def check(self, beats: Mapping[int, Heartbeat]) -> None:
        if any(beat.phase < Phase.STEP for beat in beats.values()):
            self._first = {}
            return
        first = self._first = self._first or dict(beats)
        if all(
            beat.sent - first[rank].sent >= _WINDOW_SECONDS and beat.step - first[rank].step >= _WINDOW_STEPS
            for rank, beat in beats.items()
        ):
            self._first = dict(beats)
            self._report(beats, _slowdowns(first, beats))

    def _report(self, beats: Mapping[int, Heartbeat], slow: dict[int, float]) -> None:
        self._slow_windows = Counter({rank: self._slow_windows[rank] + 1 for rank in slow})
        by_node = defaultdict(list)
        for rank in sorted(slow.keys() - self._named):
            if self._slow_windows[rank] >= _WINDOWS:
                self._named.add(rank)
                by_node[beats[rank].process.node].append(rank)
        for ranks in by_node.values():
            self._note(
                f"The node {beats[ranks[0]].process.host} is slow: the forward passes of "
                f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} take "
                f"{max(slow[rank] for rank in ranks):.1f} times as long as the others', and every step waits for "
                "them. Look for other load or a throttled device there, or take the node out of the cluster."
            )


def _slowdowns(first: Mapping[int, Heartbeat], last: Mapping[int, Heartbeat]) -> dict[int, float]:
    """A worker with a larger share of the batch is not slow, so it must be slower both by step and by token."""
    by_step, by_token, step_seconds = {}, {}, 0.0
    for rank, beat in last.items():
        seconds, steps = beat.forward_seconds - first[rank].forward_seconds, beat.step - first[rank].step
        step_seconds = (beat.sent - first[rank].sent) / steps
        if seconds > 0:
            by_step[rank], by_token[rank] = (
                seconds / steps,
                seconds / max(beat.tokens - first[rank].tokens, 1),
            )
    if not by_step:
        return {}
    step, token = median_low(by_step.values()), median_low(by_token.values())
    ratios = {rank: min(by_step[rank] / step, by_token[rank] / token) for rank in by_step}
    return {
        rank: ratio
        for rank, ratio in ratios.items()
        if ratio >= _SLOWER and by_step[rank] - step >= max(_LEAST_SECONDS, _SHARE_OF_TIME * step_seconds)
    }
