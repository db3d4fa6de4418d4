"""Autocast's rounding, for collectives and for the products that autocast does not know."""

import torch
from torch import Tensor


def in_compute_type(tensor: Tensor, without_autocast: torch.dtype | None = None) -> Tensor:
    """Rounds as autocast would at the next product. Before a collective, that halves what is sent."""
    if torch.is_autocast_enabled(device := tensor.device.type):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor if without_autocast is None else tensor.to(without_autocast)
