"""How many workers to start, where, and what each reserves. Plain arithmetic on the cluster's resources."""

import functools
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rayapp.errors import UserError
from rayapp.recipe.cluster import Cluster as Settings

Resources = Mapping[str, float]
_GPUS_TO_TRY_FOR = 64


@dataclass(frozen=True)
class Autoscaler:
    limits: Resources | None
    """The most of each resource that it may provide, if known."""
    node_types: Sequence[Resources] = ()
    """The resources of each type of node that it may add, if known."""


class NodeStatus(NamedTuple):
    alive: set[str]
    draining: set[str]
    """The nodes that have a preemption notice."""
    total: dict[str, int]
    """The GPUs or CPUs of each node that workers may use."""
    free: dict[str, int]

    def without(self, nodes: set[str]) -> "NodeStatus":
        total, free = ({node: one[node] for node in one.keys() - nodes} for one in (self.total, self.free))
        return self._replace(total=total, free=free)


@dataclass(frozen=True)
class WorkerRequest:
    kind: str
    """GPU or CPU."""
    min_workers: int
    max_workers: int
    requested: int
    """How many an autoscaler is asked to make room for."""
    one_per_node: bool = False
    """One group, if workers come in groups."""
    group: int = 1
    """The number of workers is a multiple of this."""
    together: int = 1
    """The number on each node is a multiple of this."""


@dataclass(frozen=True)
class Placement:
    nodes: tuple[str, ...]
    """Each worker's node."""
    kind: str
    per_worker: int

    @property
    def reserved(self) -> Counter[str]:
        return Counter(self.nodes * self.per_worker)


@dataclass(frozen=True)
class TrialSlots:
    """Equal shares of a cluster, for a sweep's trials."""

    count: int
    workers: int
    kind: str
    per_worker: int
    on_one_node: bool = False

    def __str__(self) -> str:
        device = "a GPU" if self.kind == "GPU" else plural(self.per_worker, "core")
        workers = (
            f"one worker with {device}" if self.workers == 1 else f"{self.workers} workers with {device} each"
        )
        return f"{plural(self.count, 'trial')} at a time, on {workers}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def resource_limits(config: Mapping[str, Any]) -> Resources | None:
    """Return the most CPUs and the most GPUs that a cluster file allows, if it states what its nodes have."""
    types, most_nodes = dict(config.get("available_node_types", {})), config.get("max_workers", 2)
    head = types.pop(config.get("head_node_type"), {}).get("resources") or {}
    if not types or not all(one.get("resources") for one in types.values()):
        return None
    nodes = [one["resources"] for one in types.values() for _ in range(one.get("max_workers", most_nodes))]
    return {
        kind: head.get(kind, 0) + sum(heapq.nlargest(most_nodes, (node.get(kind, 0) for node in nodes)))
        for kind in ("CPU", "GPU")
    }


def worker_request(
    settings: Settings, rows: int, nodes: Sequence[Resources], autoscaler: Autoscaler | None
) -> WorkerRequest:
    """`rows` is the batch size, beyond which more workers would have nothing to do."""
    limits = (autoscaler and autoscaler.limits) or {}

    def most(kind: str) -> int:
        return int(max(sum(int(node.get(kind, 0)) for node in nodes), limits.get(kind, 0)))

    gpus = settings.accelerator == "gpu" or (settings.accelerator == "auto" and most("GPU"))
    kind, fewest = "GPU" if gpus else "CPU", settings.fewest_workers
    # Nodes may also be added by hand, which a range is willing to wait for.
    may_yet_grow = autoscaler.limits is None if autoscaler else isinstance(settings.workers, tuple)
    if fewest > most(kind) and not may_yet_grow:
        raise too_many_workers(
            fewest, kind, f"the cluster {'can grow to' if autoscaler else 'has'} {most(kind)}"
        )
    together = settings.tensor_parallel
    types = [*nodes, *(autoscaler.node_types if autoscaler else ())]
    largest = int(max((one.get(kind, 0) for one in types), default=0))
    if 0 < largest < together and not may_yet_grow:
        raise UserError(
            f"cluster.tensor_parallel: a group of {together} must lie within one node, and the largest has "
            f"{plural(largest, kind)}. Lower it, or use cluster.context_parallel or cluster.parallelism=fsdp."
        )
    request = functools.partial(WorkerRequest, kind, fewest, group=settings.group_size, together=together)
    if wanted := settings.most_workers:
        return request(wanted, settings.whole_groups(min(wanted, most(kind))) if limits else wanted)
    useful = settings.whole_groups(rows * settings.row_workers)
    if gpus:
        return request(
            useful, settings.whole_groups(min(useful, most(kind) + _GPUS_TO_TRY_FOR * may_yet_grow))
        )
    # One process with all of a node's cores beats several that must exchange gradients.
    return request(useful, fewest, one_per_node=True)


def count_workers(request: WorkerRequest, free: Mapping[str, int]) -> int:
    """`free` is what each node has of the wanted kind."""
    workers = min(request.max_workers, sum(_room(request, units) for units in free.values()))
    return workers - workers % request.group


def place(request: WorkerRequest, free: Mapping[str, int]) -> Placement | None:
    """Return None if too few workers fit. CPU workers divide the free cores equally."""
    workers = count_workers(request, free)
    if workers < request.min_workers:
        return None

    def room(node: str, each: int) -> int:
        return free[node] // each // request.together * request.together

    sizes = range(max(free.values()), 0, -1) if request.kind == "CPU" else [1]
    each = next(size for size in sizes if sum(room(node, size) for node in free) >= workers)
    roomiest_first = sorted(free, key=lambda node: (-free[node], node))
    slots = [node for node in roomiest_first for _ in range(room(node, each))]
    return Placement(tuple(slots[:workers]), request.kind, each)


def _room(request: WorkerRequest, units: int) -> int:
    workers = min(request.group, units) if request.one_per_node else units
    return workers - workers % request.together


def place_everywhere(usual: Placement, free: Mapping[str, int]) -> Placement:
    """Put a worker on every free GPU, or else on every free node. `usual` is where a run would be placed."""
    idle = {node: count for node, count in sorted(free.items()) if count}
    if usual.kind == "GPU":
        return Placement(tuple(Counter(idle).elements()), "GPU", 1)
    return usual if idle.keys() <= set(usual.nodes) else Placement(tuple(idle), "CPU", min(idle.values()))


def trial_slots(
    request: WorkerRequest,
    trials: int,
    nodes: Sequence[Resources],
    autoscaler: Autoscaler | None,
    cpus_each: int = 1,
) -> TrialSlots:
    """More trials at once beat more workers for each, which must exchange gradients."""
    present = {str(number): int(node.get(request.kind, 0)) for number, node in enumerate(nodes)}
    capacity = sum(present.values())
    if autoscaler:
        limit = autoscaler.limits.get(request.kind, 0) if autoscaler.limits else capacity + _GPUS_TO_TRY_FOR
        capacity = max(capacity, int(limit))
    count = max(
        1, min(trials, capacity // (request.min_workers * (cpus_each if request.kind == "CPU" else 1)))
    )
    workers = count * request.min_workers
    fitting = place(
        WorkerRequest(request.kind, workers, workers, workers, together=request.together), present
    )
    return TrialSlots(
        count,
        request.min_workers,
        request.kind,
        fitting.per_worker if fitting else 1,
        1 < request.together == request.min_workers,
    )


def require_gpus_on_a_node(needed: int, most: int) -> None:
    if needed > max(1, most):
        raise UserError(
            f"The model needs {needed} GPUs of one node, and {most} can be had there. Quantize it, or use more."
        )


def too_many_workers(workers: int, kind: str, capacity: str) -> UserError:
    if workers == 1:
        return UserError(f"A worker needs a {kind}, but {capacity}. See cluster.accelerator.")
    return UserError(
        f"cluster.workers: {workers} workers need a {kind} each, but {capacity}. Lower it: the batches stay the same."
    )
