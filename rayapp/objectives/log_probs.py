"""The arguments of a loss function. Importing this does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Pairs(NamedTuple):
    """A micro-batch of pairs. Every tensor has one float64 for each pair, and may be empty."""

    chosen: Tensor
    """The summed log-probability of the chosen reply's trained tokens."""
    rejected: Tensor
    chosen_length: Tensor
    """The number of those tokens."""
    rejected_length: Tensor
    reference_chosen: Tensor
    """The same sum under the reference model, or None without one."""
    reference_rejected: Tensor


class Tokens(NamedTuple):
    """The trained tokens of a micro-batch. Every tensor has one float32 for each, and may be empty."""

    log_probs: Tensor
    reference_log_probs: Tensor
    """The same under the reference model, or None without one."""
