"""Which worker or link is the cause when a group makes no progress, in words."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rayapp.cluster.heartbeat import Heartbeat
from rayapp.errors import first_few
from rayapp.runs.activity import Phase

_DURING = {
    Phase.STARTING: "while starting",
    Phase.FIRST_STEP: "in step {:,}",
    Phase.STEP: "in step {:,}",
    Phase.VALIDATION: "in the validation of step {:,}",
    Phase.CHECKPOINT: "while saving step {:,}",
    Phase.FINISHING: "after the last step",
}


class Hang(RuntimeError):
    """Workers have stopped making progress."""

    nodes: frozenset[str] = frozenset()
    """Those of the workers that caused it."""
    link: tuple[str, str] | None = None
    """A node, and another that it cannot reach."""


@dataclass
class Findings:
    """What was seen on the workers' nodes, from outside their processes."""

    stopped: set[int] = field(default_factory=set)
    """Ranks that a signal has frozen."""
    places: dict[int, str] = field(default_factory=dict)
    """Of the silent ranks, where their nodes answered."""
    silent_links: list[tuple[str, str]] = field(default_factory=list)


def position(beat: Heartbeat) -> tuple[int, Phase]:
    return beat.step, beat.phase


def during(beat: Heartbeat) -> str:
    return _DURING[beat.phase].format(beat.step)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} minutes"


def holding_up(beats: Mapping[int, Heartbeat]) -> list[Heartbeat]:
    """The workers that the others wait for: the furthest behind of those that do not wait themselves."""
    behind = {
        rank: (position(beat), beat.stall.collectives)
        for rank, beat in sorted(beats.items())
        if beat.stall and not beat.stall.waiting
    }
    least = min(behind.values(), default=None)
    return [beats[rank] for rank in behind if behind[rank] == least]


def explain(
    beats: Mapping[int, Heartbeat], silent: Collection[int], findings: Findings, seconds: float
) -> Hang:
    if findings.silent_links and not findings.stopped:
        return _silent_link(beats, findings.silent_links, seconds)
    behind, waited = min(beats.values(), key=position), duration(seconds)
    if silent:
        culprits = [beats[rank] for rank in sorted(findings.stopped or silent)]
        first = culprits[0]
        # Its last heartbeat may be some steps old.
        when = during(first).replace("in step", "near step")
        if findings.stopped:
            cause = f"a signal has stopped its process {first.process.pid} {findings.places[first.rank]}"
        elif first.rank in findings.places:
            cause = f"it is stuck in native code that lets no other thread run, {findings.places[first.rank]}"
        else:
            cause = "its node does not answer either"
        text = f"{_workers(culprits)} {when}, with no answer for {waited}: {cause}."
    elif missing := sorted(set(range(behind.workers)) - beats.keys()):
        culprits, text = [], f"Worker {missing[0]} hangs: it has not begun {waited} after the others."
    elif culprits := holding_up(beats):
        first = culprits[0]
        assert first.stall
        subject = "it" if len(culprits) == 1 else f"worker {first.rank}"
        text = f"{_workers(culprits)} {during(first)}, with no progress for {waited}: {subject} is {first.stall.place}."
        if len(culprits) == len(beats) > 1:
            text += " None is behind the others, so a GPU or the network may be the cause."
    else:
        place = f" Worker {behind.rank} is {behind.stall.place}." if behind.stall else ""
        text = (
            f"The workers hang {during(behind)}: all have waited for each other for {waited}, so a GPU or the "
            f"network between them has stopped.{place}"
        )
    hang = Hang(text)
    hang.nodes = frozenset(beat.process.node for beat in culprits)
    return hang


def _workers(culprits: list[Heartbeat]) -> str:
    hosts = first_few(list(dict.fromkeys(beat.process.host for beat in culprits)), 2)
    ranks = first_few([str(beat.rank) for beat in culprits])
    return f"Worker {ranks} on {hosts} hangs" if len(culprits) == 1 else f"Workers {ranks} on {hosts} hang"


def _silent_link(beats: Mapping[int, Heartbeat], links: list[tuple[str, str]], seconds: float) -> Hang:
    hosts = {beat.process.node: beat.process.host for _, beat in sorted(beats.items())}
    ends = Counter(node for link in links for node in link)
    # The node with the most silent links. Of equals the last, as rank 0 may share the driver's.
    node, peer = max(links, key=lambda link: (ends[link[0]], list(hosts).index(link[0])))
    hang = Hang(
        f"The workers hang {during(min(beats.values(), key=position))}, with no progress for {duration(seconds)}: "
        f"the network link from {hosts[node]} to {hosts[peer]} has gone silent."
    )
    hang.link = node, peer
    return hang
