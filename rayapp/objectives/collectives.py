"""A subset of the workers, and collectives that gradients flow back through.

Each backward pass is the true adjoint. So every worker finds a part of a weight's gradient, and the sum over
the workers that hold the weight is the whole, on any layout.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """A subset of the workers that includes this one."""

    rank: int = 0
    size: int = 1
    processes: dist.ProcessGroup | None = None
    """None for all workers."""

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """In place, and without a gradient."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.processes)
        return tensor

    def summed(self, tensor: Tensor) -> Tensor:
        return _AllReduce.apply(tensor, self) if self.size > 1 else tensor

    def all_to_all(
        self, tensor: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Sends each member an equal run of rows, or as many as `sent` says. Returns what they sent here."""
        return _AllToAll.apply(tensor, self, sent, received) if self.size > 1 else tensor

    def all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        """The members' tensors, joined along `dim`."""
        return torch.cat(self.all_to_all(tensor.expand(self.size, *tensor.shape)).unbind(), dim)

    def own_part(self, tensor: Tensor, dim: int) -> Tensor:
        length = tensor.shape[dim] // self.size
        return tensor.narrow(dim, self.rank * length, length)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return group.all_reduce_sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce_sum(gradient.clone(memory_format=torch.contiguous_format)), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, sent: Any, received: Any) -> Tensor:
        ctx.backwards = group, received, sent
        return _exchange(tensor, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.backwards), None, None, None


def _exchange(tensor: Tensor, group: ProcessGroup, sent: Any, received: Any) -> Tensor:
    output = tensor.new_empty(tensor.shape[0] if received is None else sum(received), *tensor.shape[1:])
    dist.all_to_all_single(output, tensor.contiguous(), received, sent, group=group.processes)
    return output
