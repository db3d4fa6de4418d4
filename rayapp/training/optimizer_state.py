"""Where an optimizer's state lives: beside the weights, or in host memory between updates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rayapp.models.state_dict import is_sharded, local


def zeros_for(
    weight: Tensor, offload: bool, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """By default, of the shape and type of this worker's part of the weight."""
    own = local(weight)
    return torch.zeros(
        own.shape if shape is None else shape,
        dtype=dtype or own.dtype,
        device="cpu" if offload else own.device,
        pin_memory=offload and own.is_cuda,
    )


@contextmanager
def beside(weight: Tensor, *state: Tensor) -> Iterator[list[Tensor]]:
    """Yields the state on the weight's device, and copies it back if that took a copy."""
    moved = [one.to(weight.device, non_blocking=True) for one in state]
    yield moved
    for kept, updated in zip(state, moved, strict=True):
        if updated is not kept:
            kept.copy_(updated)


def placed_like(weight: Any, own: Tensor) -> Tensor:
    """Marks `own` as the same part of a whole tensor that this worker has of the weight, for a checkpoint."""
    # `DTensor.from_local` would move it from the host to the mesh's device.
    return type(weight)(own, weight._spec, requires_grad=False) if is_sharded(weight) else own
