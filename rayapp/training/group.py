"""The workers' process group, and the collectives that rayapp calls outside DDP and FSDP."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rayapp.runs.activity import current_activity
from rayapp.training import hardware
from rayapp.training.worker import Worker

Value = TypeVar("Value")
SLOWEST_WORKER = timedelta(hours=2)


@dataclass(frozen=True)
class ProcessGroup:
    """A subset of the workers that includes this one."""

    rank: int = 0
    size: int = 1
    processes: dist.ProcessGroup | None = None
    """None for all workers."""

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.processes)
        return tensor

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Sends `tensor[i]` to member i, and returns what each member sent here."""
        if self.size == 1:
            return tensor
        received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, tensor.contiguous(), group=self.processes)
        return received


@dataclass(frozen=True)
class WorkerGroup:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    store: dist.Store | None = None
    mesh: DeviceMesh | None = None
    """Set under FSDP only."""

    @property
    def shards(self) -> ProcessGroup:
        """The workers that hold one copy of the model between them."""
        return self._along("shard")

    @property
    def replicas(self) -> ProcessGroup:
        """The workers that hold the same part of it."""
        return ProcessGroup(self.rank, self.size) if self.mesh is None else self._along("replicate")

    @property
    def shards_weights(self) -> bool:
        return self.shards.size > 1

    def _along(self, name: str) -> ProcessGroup:
        mesh = self.mesh
        if mesh is None or name not in (mesh.mesh_dim_names or ()):
            return ProcessGroup()
        processes = mesh.get_group(name)
        return ProcessGroup(processes.rank(), processes.size(), processes)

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

    def sharded(self, shards: int) -> "WorkerGroup":
        """Add the device mesh for FSDP, with each copy of the model sharded over `shards` workers."""
        sizes = (
            {"replicate": self.size // shards, "shard": shards} if shards < self.size else {"shard": shards}
        )
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return replace(self, mesh=mesh)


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
        yield WorkerGroup(rank, size, device, store)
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
