"""The workers' process group, and the collectives that rayapp calls outside DDP and FSDP."""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rayapp.models.state_dict import is_sharded
from rayapp.objectives.collectives import ProcessGroup
from rayapp.objectives.row_split import RowSplit
from rayapp.runs.activity import current_activity
from rayapp.training import hardware
from rayapp.training.layout import ParallelLayout
from rayapp.training.worker import Worker

Value = TypeVar("Value")
SLOWEST_WORKER = timedelta(hours=2)


class Holding(NamedTuple):
    """How the workers hold one kind of weight."""

    holders: ProcessGroup
    """The workers that hold one copy between them."""
    replicas: ProcessGroup
    """The workers that hold the same part of it."""
    mesh: DeviceMesh | None = None
    """FSDP's dimensions, and then that of the parts if there are any. None without FSDP."""


@dataclass(frozen=True)
class WorkerGroup:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    store: dist.Store | None = None
    layout: ParallelLayout = ParallelLayout()
    split: RowSplit = RowSplit()
    experts: ProcessGroup = ProcessGroup()
    sharded: Mapping[str, Holding] | None = None

    @property
    def holdings(self) -> Mapping[str, Holding]:
        """By the kinds of `ParallelLayout.parts`."""
        return self.sharded or {"whole": Holding(ProcessGroup(), ProcessGroup(self.rank, self.size))}

    @property
    def data(self) -> "DataGroup":
        return DataGroup(self)

    @property
    def shards_weights(self) -> bool:
        return any(holding.holders.size > 1 for holding in self.holdings.values())

    def kind_of(self, weight: Any) -> str:
        last = weight.device_mesh.mesh_dim_names[-1] if is_sharded(weight) else None
        return last if last in ("tensor", "expert") else "whole"

    def sum(self, values: Sequence[float]) -> list[float]:
        """All-reduce numbers in float64, which adds whole numbers below 2**53 exactly."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def all_gather_int(self, number: int) -> list[int]:
        return [int(one) for one in self.sum([number * (rank == self.rank) for rank in range(self.size)])]

    def gather(self, value: Value) -> list[Value]:
        """All-gather a Python value. The result is ordered by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def barrier(self, point: str, timeout: timedelta = SLOWEST_WORKER) -> None:
        """Wait for all workers, for longer than a collective would: one may be busy with a download."""
        if self.store and self.size > 1:
            if self.store.add(f"reached/{point}", 1) == self.size:
                self.store.set(f"passed/{point}", "1")
            self.store.wait([f"passed/{point}"], timeout)

    def leave_together(self, point: str, timeout: timedelta = SLOWEST_WORKER) -> None:
        """A last barrier. Rank 0 holds the store, and must not leave before the others have passed it."""
        self.barrier(point, timeout)
        self.sum([0])

    def laid_out(self, layout: ParallelLayout) -> "WorkerGroup":
        """Add the layout's process groups and device meshes."""
        group = functools.cache(self._group)  # On a GPU, each has buffers of its own.
        sharded = layout.shards and {
            kind: self._holding(layout, kind, group)
            for kind, parts in layout.parts.items()
            if parts > 1 or kind == "whole"
        }
        split = RowSplit(
            group(layout.context, layout.tensor),
            group(layout.tensor, 1),
            group(layout.row_workers, 1),
        )
        experts = group(layout.expert, 1)
        return replace(self, layout=layout, split=split, experts=experts, sharded=sharded or None)

    def _holding(
        self, layout: ParallelLayout, kind: str, group: Callable[[int, int], ProcessGroup]
    ) -> Holding:
        holders, parts = layout.holders(kind), layout.parts[kind]
        sizes = {"replicate": self.size // holders, "shard": holders // parts, kind: parts}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        replicas = _along(mesh, "replicate") if "replicate" in sizes else ProcessGroup()
        return Holding(_along(mesh, "shard") if parts == 1 else group(holders, 1), replicas, mesh)

    def _group(self, size: int, stride: int) -> ProcessGroup:
        """This worker's group of `size` ranks that lie `stride` apart."""
        if size in (1, self.size):
            return ProcessGroup(self.rank % size, size, dist.group.WORLD if size > 1 else None)
        blocks = range(0, self.size, size * stride)
        groups = [
            list(range(start + offset, start + size * stride, stride))
            for start in blocks
            for offset in range(stride)
        ]
        processes, _ = dist.new_subgroups_by_enumeration(groups)
        return ProcessGroup(processes.rank(), size, processes)


def _along(mesh: DeviceMesh, dim: str) -> ProcessGroup:
    processes = mesh.get_group(dim)
    return ProcessGroup(processes.rank(), processes.size(), processes)


class DataGroup:
    """The workers as the rows are divided: those that take the same rows are one member, and the first speaks for it."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers, self._each = workers, workers.layout.row_workers
        self.rank, self.size = workers.rank // self._each, workers.size // self._each
        self.shards_weights = workers.shards_weights

    def counted_once(self, values: Sequence[float]) -> list[float]:
        """This worker's terms of a sum over all workers."""
        return [0] * len(values) if self._workers.rank % self._each else list(values)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._workers.sum(self.counted_once(values))

    def all_gather_int(self, number: int) -> list[int]:
        return self._workers.all_gather_int(number)[:: self._each]

    def gather(self, value: Value) -> list[Value]:
        return self._workers.gather(value)[:: self._each]


def joined(
    worker: Worker, gpu_memory_limit: float | None, sharded: bool = False, threads: int | None = None
) -> AbstractContextManager[WorkerGroup]:
    """Claim the worker's device and join the other workers. Every kind of training begins with this."""
    device = hardware.claim(worker.device, threads or worker.threads, gpu_memory_limit, sharded)
    return join(worker.rank, worker.workers, device, worker.host, worker.broadcast, always=sharded)


@contextmanager
def join(
    rank: int,
    size: int,
    device: torch.device,
    host: str,
    broadcast: Callable[[Any], Any],
    always: bool,
    timeout: timedelta | None = None,
) -> Iterator[WorkerGroup]:
    """`host` is this worker's address; `broadcast` hands rank 0's value to every worker.

    A single worker gets a process group only with `always`. By default, NCCL's collectives wait ten minutes.
    """
    if size == 1 and not always:
        yield WorkerGroup(rank, size, device)
        return
    store: dist.Store = dist.HashStore() if size == 1 else _rendezvous(rank, size, host, broadcast)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if size > 1:
        current_activity.get().count_collectives = _count_collectives
    try:
        yield WorkerGroup(rank, size, device, store, ParallelLayout(size))
    except BaseException:
        if size == 1:  # With more, NCCL would wait for the other workers' pending operations.
            dist.destroy_process_group()
        raise
    current_activity.get().count_collectives = int
    # DDP must be freed first. As the group's last owner it would hold the GIL while it waits for
    # gloo's threads, which need the GIL to end.
    gc.collect()
    dist.destroy_process_group()


def _count_collectives() -> int:
    """Those that this worker has begun in all its groups, DDP's and FSDP's included."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def _rendezvous(rank: int, size: int, host: str, broadcast: Callable[[Any], Any]) -> dist.Store:
    store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False) if rank == 0 else None
    first_host, port = broadcast(store and (host, store.port))
    return store or dist.TCPStore(first_host, port, size)
