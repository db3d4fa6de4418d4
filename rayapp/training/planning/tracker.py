"""Records when each fake tensor's memory is allocated and freed."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rayapp.models.state_dict import local

COMMUNICATION = "communication"
_NEVER = 1 << 62


class TooManyOperations(Exception):
    """The trace is taking too long, as it does in a model that loops over its tokens in Python."""


@dataclass
class _Allocation:
    size: int
    part: str
    allocated: int
    freed: int = _NEVER


class MemoryTracker(TorchDispatchMode):
    """Enter it inside a FakeTensorMode. It also handles the few operations that fake tensors lack."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.part = "weights"
        """The label for new allocations."""
        self.operations_left = math.inf
        self._fake_mode, self._clock = fake_mode, itertools.count()
        self._allocations: list[_Allocation] = []
        self._live: dict[int, _Allocation] = {}

    def __enter__(self) -> "MemoryTracker":
        # FSDP frees gathered weights by resizing their storage, which a dispatch mode does not see.
        resize = self._resize = torch.UntypedStorage.resize_

        def tracked_resize(storage: Any, size: int) -> Any:
            resize(storage, size)
            if id(storage) in self._live:
                self._live[id(storage)].part = COMMUNICATION
                self._free(id(storage))
                self._allocate(storage, COMMUNICATION)

        torch.UntypedStorage.resize_ = tracked_resize  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # The operation is dispatched again, on the local tensors.
            return NotImplemented
        self.operations_left -= func.namespace == "aten"
        if self.operations_left < 0:
            self.operations_left = math.inf
            raise TooManyOperations
        if func is torch.ops.aten._local_scalar_dense.default and getattr(args[0], "constant", True) is None:
            return 1.0 if args[0].is_floating_point() else args[0].dtype != torch.bool and 1
        if func is torch.ops.aten._grouped_mm.default:
            output = _grouped_product(*args, **kwargs or {})
        else:
            output = func(*args, **kwargs or {})
        if func.namespace == "c10d":
            self.count_as(COMMUNICATION, tree_leaves(args))
        for tensor in tree_leaves(output):
            ours = getattr(tensor, "fake_mode", None) is self._fake_mode and tensor.device.type == "cpu"
            if ours and id(storage := tensor.untyped_storage()) not in self._live:
                self._allocate(storage, self.part)
                weakref.finalize(storage, self._free, id(storage))
        return output

    def now(self) -> int:
        return next(self._clock)

    def count_as(self, part: str, tensors: Iterable[Any]) -> None:
        """Relabels the tensors' memory, for their whole lifetime."""
        for tensor in tensors:
            if isinstance(tensor, Tensor) and (found := self._live.get(id(local(tensor).untyped_storage()))):
                found.part = part

    def still_held(self, start: int, end: int) -> int:
        """The bytes that were allocated between two times and are not yet freed."""
        return sum(one.size for one in self._live.values() if start < one.allocated < end)

    def peak_since(self, start: int) -> dict[str, int]:
        """The bytes of each part at the moment when their sum was largest."""
        held = [one for one in self._allocations if one.freed > start]
        changes = sorted([(a.allocated, a.size) for a in held] + [(a.freed, -a.size) for a in held])
        totals = zip(itertools.accumulate(size for _, size in changes), changes, strict=True)
        _, (moment, _) = max(totals, key=lambda total: total[0])
        parts: Counter[str] = Counter()
        for one in held:
            parts[one.part] += one.size * (one.allocated <= moment < one.freed)
        return dict(+parts)

    def _allocate(self, storage: Any, part: str) -> None:
        self._live[id(storage)] = _Allocation(storage.nbytes(), part, self.now())
        self._allocations.append(self._live[id(storage)])

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = self.now()


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor, *_: Any, **__: Any) -> Tensor:
    """An empty output for a grouped matmul. torch's own shape function accepts only bfloat16."""
    groups = [len(offs)] if left.ndim == right.ndim == 2 else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
