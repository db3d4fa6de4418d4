"""Runs a function once on every free GPU or node, and says which gave no answer."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from rayapp.cluster.interface import Attempt, Nodes, Result, Worker
from rayapp.cluster.placement import Placement
from rayapp.errors import brief


class _Answer(NamedTuple):
    rank: int
    node: str
    result: Any


def run_everywhere(
    function: Callable[[Worker], Result],
    usual: Placement,
    nodes: Nodes,
    launch: Callable[[Callable[[Worker], None], Placement], Attempt[None]],
    this_node: Callable[[], str],
    seconds: float,
) -> tuple[list[tuple[str, Result]], list[str]]:
    """Each worker's node and result, by rank; and what went wrong. `usual` is where a run would be placed."""
    survey, problems = nodes.survey(usual.kind), []
    placement, answers, deadline = _covering(usual, survey.free), list[_Answer](), time.monotonic() + seconds
    with closing(launch(functools.partial(_answer, function, this_node), placement)) as attempt:
        while not attempt.ended and time.monotonic() < deadline:
            answers += [event for event in attempt.events(stop=False) if isinstance(event, _Answer)]
    if attempt.failure:
        where = f" on {nodes.name(attempt.failure.node)}" if attempt.failure.node else ""
        problems.append(f"The workers failed{where}: {brief(attempt.failure.error)}")
    else:
        missing = Counter(placement.nodes) - Counter(answer.node for answer in answers)
        problems += [f"{nodes.name(node)}: It gave no answer in {seconds:.0f} s." for node in missing]
    busy = [node for node in survey.total if node not in placement.nodes]
    problems += [f"{nodes.name(node)}: It has no free {usual.kind}, so it was not tried." for node in busy]
    return [
        (nodes.name(node), result) for _, node, result in sorted(answers, key=lambda one: one.rank)
    ], problems


def _covering(usual: Placement, free: dict[str, int]) -> Placement:
    idle = {node: count for node, count in sorted(free.items()) if count}
    if usual.kind == "GPU":
        return Placement(tuple(Counter(idle).elements()), "GPU", 1)
    return usual if idle.keys() <= set(usual.nodes) else Placement(tuple(idle), "CPU", min(idle.values()))


def _answer(function: Callable[[Worker], Any], this_node: Callable[[], str], worker: Worker) -> None:
    worker.post(_Answer(worker.rank, this_node(), function(worker)))
