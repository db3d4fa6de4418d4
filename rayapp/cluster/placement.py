"""How many workers to start, where, and what each reserves. Plain arithmetic on the cluster's resources."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayapp.errors import UserError
from rayapp.recipe.schema import Cluster as Settings

Resources = Mapping[str, float]
_GPUS_TO_TRY_FOR = 64


@dataclass(frozen=True)
class Autoscaler:
    limits: Resources | None
    """The most of each resource that it may provide, if it says."""
    node_types: Sequence[Resources] = ()
    """What each kind of node that it may add has, if it says."""


@dataclass(frozen=True)
class WorkerRequest:
    kind: str
    """GPU or CPU."""
    fewest: int
    most: int
    requested: int
    """How many an autoscaler is asked to make room for."""
    one_per_node: bool = False


@dataclass(frozen=True)
class Placement:
    nodes: tuple[str, ...]
    """Of each worker."""
    kind: str
    each: int

    @property
    def held(self) -> Counter[str]:
        return Counter(self.nodes * self.each)


@dataclass(frozen=True)
class Slots:
    """Equal shares of a cluster, for a sweep's trials."""

    count: int
    workers: int
    kind: str
    each: int

    def __str__(self) -> str:
        trials = f"{self.count} trial{'s' * (self.count > 1)}"
        device = "a GPU" if self.kind == "GPU" else f"{self.each} core{'s' * (self.each > 1)}"
        workers = "one worker" if self.workers == 1 else f"{self.workers} workers"
        return f"{trials} at a time, on {workers} with {device}{' each' * (self.workers > 1)}"


def limits_of(config: Mapping[str, Any]) -> Resources | None:
    """The most CPUs and the most GPUs that a cluster file allows, if it states what its nodes have."""
    types, most_nodes = dict(config.get("available_node_types", {})), config.get("max_workers", 2)
    head = types.pop(config.get("head_node_type"), {}).get("resources") or {}
    if not types or not all(one.get("resources") for one in types.values()):
        return None
    nodes = [one["resources"] for one in types.values() for _ in range(one.get("max_workers", most_nodes))]
    return {
        kind: head.get(kind, 0) + sum(heapq.nlargest(most_nodes, (node.get(kind, 0) for node in nodes)))
        for kind in ("CPU", "GPU")
    }


def want_of(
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
        raise too_many(fewest, kind, f"the cluster {'can grow to' if autoscaler else 'has'} {most(kind)}")
    if wanted := settings.most_workers:
        return WorkerRequest(kind, fewest, wanted, min(wanted, most(kind)) if limits else wanted)
    if gpus:
        return WorkerRequest(kind, 1, rows, min(rows, most(kind) + (_GPUS_TO_TRY_FOR if may_yet_grow else 0)))
    # One process with all of a node's cores beats several that must exchange gradients.
    return WorkerRequest(kind, 1, rows, 1, one_per_node=True)


def count_workers(request: WorkerRequest, free: Mapping[str, int]) -> int:
    """`free` is what each node has of the wanted kind."""
    return min(request.most, sum(min(1, units) if request.one_per_node else units for units in free.values()))


def place(request: WorkerRequest, free: Mapping[str, int]) -> Placement | None:
    """None if too few fit. CPU workers divide the free cores equally."""
    workers = count_workers(request, free)
    if workers < request.fewest:
        return None
    sizes = range(max(free.values()), 0, -1) if request.kind == "CPU" else [1]
    each = next(size for size in sizes if sum(units // size for units in free.values()) >= workers)
    roomiest_first = sorted(free, key=lambda node: (-free[node], node))
    slots = [node for node in roomiest_first for _ in range(free[node] // each)]
    return Placement(tuple(slots[:workers]), request.kind, each)


def slots_of(
    request: WorkerRequest,
    trials: int,
    nodes: Sequence[Resources],
    autoscaler: Autoscaler | None,
    cpus_each: int = 1,
) -> Slots:
    """More trials at once beat more workers for each, which must exchange gradients."""
    present = {str(number): int(node.get(request.kind, 0)) for number, node in enumerate(nodes)}
    capacity = sum(present.values())
    if autoscaler:
        limit = autoscaler.limits.get(request.kind, 0) if autoscaler.limits else capacity + _GPUS_TO_TRY_FOR
        capacity = max(capacity, int(limit))
    count = max(1, min(trials, capacity // (request.fewest * (cpus_each if request.kind == "CPU" else 1))))
    workers = count * request.fewest
    fitting = place(WorkerRequest(request.kind, workers, workers, workers), present)
    return Slots(count, request.fewest, request.kind, fitting.each if fitting else 1)


def require_gpus_on_a_node(needed: int, most: int) -> None:
    if needed > max(1, most):
        raise UserError(
            f"The model needs {needed} GPUs of one node, and {most} can be had there. Quantize it, or use more."
        )


def too_many(workers: int, kind: str, capacity: str) -> UserError:
    if workers == 1:
        return UserError(f"A worker needs a {kind}, but {capacity}. See cluster.accelerator.")
    return UserError(
        f"cluster.workers: {workers} workers need a {kind} each, but {capacity}. Lower it: the batches stay the same."
    )
