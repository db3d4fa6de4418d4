"""Divides a micro-batch among the workers that take the same rows, and joins their results.

Context workers each run a span of every row. Tensor workers run the same span, and divide its positions at the head.
B: rows, T: tokens in a row, N: positions in all, M: those that this worker takes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.objectives.collectives import ProcessGroup
from rayapp.objectives.packing import Inputs


@dataclass(frozen=True)
class RowSplit:
    context: ProcessGroup = ProcessGroup()
    tensor: ProcessGroup = ProcessGroup()
    members: ProcessGroup = ProcessGroup()
    """All the workers of both."""

    def own_inputs(self, inputs: Inputs) -> Inputs:
        """This worker's span of each row. The segments remain those of the whole rows, padded."""
        if self.context.size == 1:
            return inputs
        rows, width = inputs.ids_BT.shape
        span = self._span(width)
        padding, start = span * self.context.size - width, span * self.context.rank

        def own(values_BT: np.ndarray, mode: Any = "constant") -> np.ndarray:
            return np.pad(values_BT, ((0, 0), (0, padding)), mode)[:, start : start + span]

        positions_BT = inputs.options.get("position_ids", np.broadcast_to(np.arange(width), (rows, width)))
        lengths_S = np.array(inputs.segments or [width] * rows)
        if padding:
            lengths_S = np.insert(lengths_S, np.flatnonzero(lengths_S.cumsum() % width == 0) + 1, padding)
        options = {"position_ids": own(positions_BT)}
        return Inputs(
            own(inputs.ids_BT),
            own(inputs.real_BT),
            own(inputs.lengths_BT, "edge"),
            options,
            lengths_S.tolist(),
        )

    def own_positions(self, places_N: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of the places, counted through all rows, this worker takes, and where they lie in its inputs."""
        span, (rows_N, columns_N) = self._span(width), np.divmod(places_N, width)
        in_span = np.flatnonzero(columns_N // span == self.context.rank)
        taken_M = np.array_split(in_span, self.tensor.size)[self.tensor.rank]
        return taken_M, rows_N[taken_M] * span + columns_N[taken_M] % span

    def total(self, own: Tensor) -> Tensor:
        """The members' sum. All go on to the same loss, so each takes back only the gradient of its own term."""
        return own if self.members.size == 1 else _Total.apply(own, self.members)

    def _span(self, width: int) -> int:
        return -(-width // self.context.size)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, members: ProcessGroup) -> Tensor:
        return members.all_reduce_sum(own.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
