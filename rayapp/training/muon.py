"""Muon (Jordan et al., 2024): momentum, orthogonalised.

M: matrices, R: rows, C: columns, S: the workers that shard a matrix, K: matrices for each, P: rows in a shard.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rayapp.models.state_dict import local
from rayapp.training.group import ProcessGroup, WorkerGroup

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS_PER_WORKER = 1 << 26
_STACK_ELEMENTS = 1 << 30


def orthogonalise(matrices_MRC: Tensor) -> Tensor:
    """Keeps each matrix's singular vectors and brings its singular values near 1."""
    if matrices_MRC.shape[1] > matrices_MRC.shape[2]:
        return orthogonalise(matrices_MRC.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x_MRC = matrices_MRC / matrices_MRC.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram_MRR = x_MRC @ x_MRC.mT
        x_MRC = torch.baddbmm(
            x_MRC, torch.baddbmm(gram_MRR, gram_MRR, gram_MRR, beta=b, alpha=c), x_MRC, beta=a
        )
    return x_MRC


class _Matrix(NamedTuple):
    """Views of the rows that this worker holds."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class Muon:
    def __init__(
        self, weights: list[torch.nn.Parameter], weight_decay: float, dtype: torch.dtype, group: WorkerGroup
    ) -> None:
        self._weight_decay, self._dtype, self._group = weight_decay, dtype, group
        self.state = {weight: {"momentum": torch.zeros_like(weight)} for weight in weights}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for (rows, columns), shards, stack in self._stacks():
            # Padded with zeros, so that each worker has as many matrices, and as many rows of each.
            count, part = -(-len(stack) // shards.size), -(-rows // shards.size)
            parts_SKPC = stack[0].weight.new_zeros(shards.size, count, part, columns, dtype=self._dtype)
            for (_, gradient, momentum), slot in zip(stack, parts_SKPC.flatten(0, 1), strict=False):
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                slot[: len(gradient)] = gradient.lerp(momentum, _MOMENTUM)

            whole_KRC = shards.all_to_all(parts_SKPC).transpose(0, 1).flatten(1, 2)
            self._orthogonalise_in_place(whole_KRC[:, :rows])
            parts_SKPC = shards.all_to_all(whole_KRC.unflatten(1, (shards.size, part)).transpose(0, 1))

            # Sized like a typical AdamW update (Liu et al., 2025), so one learning rate serves both.
            size = 0.2 * math.sqrt(max(rows, columns))
            for (weight, _, _), update in zip(stack, parts_SKPC.flatten(0, 1), strict=False):
                weight.mul_(1 - learning_rate * self._weight_decay)
                weight.add_(update[: len(weight)], alpha=-learning_rate * size)

    def _orthogonalise_in_place(self, matrices_MRC: Tensor) -> None:
        """Replicas divide the work. An all-reduce over zeros takes the same memory on any number of workers."""
        replicas = self._group.replicas
        own = slice(replicas.rank, None, replicas.size)
        done_MRC = orthogonalise(matrices_MRC[own])
        if replicas.size > 1:
            summed_MRC = matrices_MRC.new_zeros(matrices_MRC.shape)
            summed_MRC[own] = done_MRC
            done_MRC = replicas.all_reduce_sum(summed_MRC)
        matrices_MRC.copy_(done_MRC)

    def _stacks(self) -> Iterator[tuple[tuple[int, ...], ProcessGroup, list[_Matrix]]]:
        """Matrices of one shape, and the workers among whom their rows are divided."""
        by_kind = defaultdict(list)
        for weight, state in self.state.items():
            if weight.grad is None:
                continue
            shape, tensors = tuple(weight.shape[-2:]), map(local, (weight, weight.grad, state["momentum"]))
            if weight.ndim == 2:
                by_kind[shape, True].append(_Matrix(*tensors))
            else:  # A stack of experts is sharded by expert, so each matrix is whole.
                by_kind[shape, False] += map(_Matrix, *(one.view(-1, *shape) for one in tensors))
        for (shape, divided), matrices in by_kind.items():
            shards = self._group.shards if divided else ProcessGroup()
            elements = min(_STACK_ELEMENTS_PER_WORKER * self._group.replicas.size, _STACK_ELEMENTS)
            count = max(1, elements // math.prod(shape)) * shards.size
            for start in range(0, len(matrices), count):
                yield shape, shards, matrices[start : start + count]
