"""The workers of a run, and the little that they say to each other outside DDP."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    def sum(self, values: Sequence[float]) -> list[float]:
        """In float64, so whole numbers below 2**53 add up exactly."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def from_first(self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor)
        return gathered

    def replicate(self, module: torch.nn.Module) -> torch.nn.Module:
        if self.size == 1:
            return module
        # Looking for unused parameters also stops DDP from regrouping gradients after its first step.
        # That would change the order of the sums, and a resumed run would differ in the last bit.
        return torch.nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True
        )


@contextmanager
def join(
    rank: int, size: int, device: torch.device, host: str, from_first: Callable[[Any], Any]
) -> Iterator[Group]:
    """`host` is this worker's address; `from_first` hands rank 0's value to every worker."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield Group(rank, size, device)
        return
    store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False) if rank == 0 else None
    first_host, port = from_first(store and (host, store.port))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store or dist.TCPStore(first_host, port, size), rank=rank, world_size=size
    )
    yield Group(rank, size, device)
    # DDP must be freed first. As the group's last owner it would hold the GIL while it waits for
    # gloo's threads, which need the GIL to end.
    gc.collect()
    # Not after a failure: NCCL would wait for the other workers' pending operations.
    dist.destroy_process_group()
