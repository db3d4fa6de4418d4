"""A module's weights, one at a time. Needs no transformers."""

from collections.abc import Iterator
from typing import Any

import torch

Weights = Iterator[tuple[list[str], torch.Tensor]]
"""Each with all its names."""


def named_weights(model: Any) -> Weights:
    """All that a folder stores: parameters, and some buffers."""
    state = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return ((aliases, state[aliases[0]]) for aliases in names.values())
