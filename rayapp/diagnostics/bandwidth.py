"""Measures all-reduce bandwidth over all workers, within each node, and between neighbouring nodes."""

import time

import torch
import torch.distributed as dist

from rayapp.errors import UserError
from rayapp.training.group import WorkerGroup

_CPU_BYTES, _GPU_BYTES = 16 << 20, 512 << 20
_REPEATS = 5


def measure(group: WorkerGroup, workers_on_node: int) -> tuple[float, float | None, float | None]:
    """Returns bytes a second: over all workers, within this node, and with this node's faster neighbour."""
    counts, nodes = group.all_gather_int(workers_on_node), list[list[int]]()
    while (first := sum(map(len, nodes))) < group.size:  # A node's ranks are consecutive.
        nodes.append(list(range(first, first + counts[first])))
    overall = _rate(group, None)
    if len(nodes) == 1:
        return overall, overall, None
    # Links form a ring, so that a slow node has only slow links and every other node has a fast one.
    starts = sorted(range(len(nodes)), key=lambda number: number % 2) if len(nodes) > 2 else []
    links = [sorted(nodes[number] + nodes[(number + 1) % len(nodes)]) for number in starts]
    within = _subgroup_rates(group, [ranks for ranks in nodes if len(ranks) > 1])
    return overall, max(within, default=None), max(_subgroup_rates(group, links), default=overall)


def _subgroup_rates(group: WorkerGroup, subgroups: list[list[int]]) -> list[float]:
    """Measures each subgroup that this worker is in."""
    made = [(ranks, dist.new_group(ranks)) for ranks in subgroups]  # Every worker must create every group.
    rates = [_rate(group, processes) for ranks, processes in made if group.rank in ranks]
    group.sum([0])
    return rates


def _rate(group: WorkerGroup, processes: dist.ProcessGroup | None) -> float:
    size = _CPU_BYTES if group.device.type == "cpu" else _GPU_BYTES
    values, members, seconds = torch.empty(size // 4, device=group.device), dist.get_world_size(processes), []
    for _ in range(_REPEATS):
        values.fill_(1)[0].item()
        began = time.perf_counter()
        dist.all_reduce(values, group=processes)
        values[0].item()
        seconds.append(time.perf_counter() - began)
        if not (values == members).all():
            raise UserError(f"an all-reduce gave a wrong sum on rank {group.rank}")
    return 2 * (members - 1) / members * size / min(seconds)
