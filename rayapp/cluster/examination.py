"""Looking at stuck workers from outside, with a task on each of their nodes."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import ray

from rayapp.cluster.hangs import Findings
from rayapp.cluster.heartbeat import Heartbeat, WorkerProcess
from rayapp.cluster.network import accepts_connections
from rayapp.cluster.nodes import Nodes, on_node
from rayapp.cluster.stacks import dumped_stack, in_words

_ANSWER_SECONDS = 25
_CLOCK_SLACK_SECONDS = 5


def examine(nodes: Nodes, beats: Mapping[int, Heartbeat], silent: Collection[int], end: bool) -> Findings:
    """Try the links between the nodes. Kill the silent ranks that are stopped, or with `end` all silent ones."""
    addresses = nodes.addresses({beat.process.node for beat in beats.values()})
    tasks = [
        _examine_node.options(label_selector=on_node(node)).remote(
            node,
            addresses,
            {rank: beats[rank].process for rank in silent if beats[rank].process.node == node},
            end,
        )
        for node in addresses
    ]
    answered, late = ray.wait(tasks, num_returns=len(tasks), timeout=_ANSWER_SECONDS)
    for task in late:
        ray.cancel(task, force=True)
    findings = Findings()
    for task in answered:
        with suppress(ray.exceptions.RayError):
            found = ray.get(task)
            findings.stopped |= found.stopped
            findings.places |= found.places
            findings.silent_links += found.silent_links
    return findings


@ray.remote(num_cpus=0, max_retries=0)
def _examine_node(
    node: str, addresses: dict[str, tuple[str, int]], silent: dict[int, WorkerProcess], end: bool
) -> Findings:
    def is_silent(peer: str) -> bool:
        return not any(accepts_connections(*addresses[peer]) for _ in range(2))

    def look_at(rank: int) -> None:
        worker = silent[rank]
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(worker.pid)
            if (
                abs(process.create_time() - worker.created) > _CLOCK_SLACK_SECONDS
            ):  # Its number was used again.
                return
            stopped = process.status() == psutil.STATUS_STOPPED
            if stopped or end:
                findings.places[rank] = in_words(
                    dumped_stack(worker.pid, worker.dump_descriptor, worker.thread)
                )
                findings.stopped.update([rank] if stopped else [])
                process.kill()  # No other signal reaches a stopped process.

    findings, peers = Findings(), sorted(addresses.keys() - {node})
    with ThreadPoolExecutor(64) as pool:
        links = pool.map(is_silent, peers)
        list(pool.map(look_at, silent))
        findings.silent_links = [(node, peer) for peer, cut in zip(peers, links, strict=True) if cut]
    return findings
