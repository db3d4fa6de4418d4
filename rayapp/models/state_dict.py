"""Helpers for a module's state dict and for sharded tensors. Needs no transformers."""

from collections.abc import Iterator
from typing import Any

import torch

Weights = Iterator[tuple[list[str], torch.Tensor]]
"""Each weight once, with its names. A tied weight has several."""


def named_weights(model: Any) -> Weights:
    """The parameters and persistent buffers."""
    state = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return ((aliases, state[aliases[0]]) for aliases in names.values())


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This worker's rows of a sharded tensor, or all of any other. It shares the tensor's memory."""
    detached: Any = tensor.detach()
    return detached.to_local() if is_sharded(detached) else detached
