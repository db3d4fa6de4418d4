"""Muon (Jordan et al., 2024): momentum, orthogonalised.

M: matrices, R: rows, C: columns, S: the workers that hold a matrix, K: matrices for each, P: rows in a shard,
T: the parts that tensor parallelism makes of a matrix.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayapp.models.state_dict import local
from rayapp.objectives.collectives import ProcessGroup
from rayapp.training.group import WorkerGroup
from rayapp.training.optimizer_state import beside, placed_like, zeros_for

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
    """Views of the part that this worker holds."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class _Kind(NamedTuple):
    """Matrices of one shape that are held in one way."""

    shape: tuple[int, ...]
    holders: ProcessGroup
    replicas: ProcessGroup
    parts: int = 1
    dim: int = 0
    """The dimension that those parts are of. FSDP then shards each part's rows."""


class Muon:
    def __init__(
        self,
        weights: list[torch.nn.Parameter],
        weight_decay: float,
        dtype: torch.dtype,
        group: WorkerGroup,
        offload: bool = False,
    ) -> None:
        self._weight_decay, self._dtype, self._group = weight_decay, dtype, group
        self._momenta = {weight: zeros_for(weight, offload) for weight in weights}

    def state(self, blank: bool = False) -> dict[Tensor, dict[str, Tensor]]:
        return {weight: {"momentum": placed_like(weight, own)} for weight, own in self._momenta.items()}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for kind, stack in self._stacks():
            holders, shards = kind.holders, kind.holders.size // kind.parts
            rows, columns = (
                size // kind.parts if dim == kind.dim else size for dim, size in enumerate(kind.shape)
            )
            # Padded with zeros, so that each worker has as many matrices, and as many rows of each.
            count, part = -(-len(stack) // holders.size), -(-rows // shards)
            own_SKPC = stack[0].weight.new_zeros(holders.size, count, part, columns, dtype=self._dtype)
            for (_, gradient, kept), slot in zip(stack, own_SKPC.flatten(0, 1), strict=False):
                with beside(gradient, kept) as (momentum,):
                    momentum.lerp_(gradient, 1 - _MOMENTUM)
                    slot[: len(gradient)] = gradient.lerp(momentum, _MOMENTUM)

            parts_TKRC = holders.all_to_all(own_SKPC).unflatten(0, (shards, -1)).movedim(0, 2).flatten(2, 3)
            _orthogonalise_in_place(parts_TKRC[:, :, :rows], kind)
            own_SKPC = holders.all_to_all(parts_TKRC.unflatten(2, (shards, part)).movedim(2, 0).flatten(0, 1))

            # Sized like a typical AdamW update (Liu et al., 2025), so one learning rate serves both.
            size = 0.2 * math.sqrt(max(kind.shape))
            for (weight, _, _), update in zip(stack, own_SKPC.flatten(0, 1), strict=False):
                weight.mul_(1 - learning_rate * self._weight_decay)
                weight.add_(update[: len(weight)], alpha=-learning_rate * size)

    def _stacks(self) -> Iterator[tuple[_Kind, list[_Matrix]]]:
        by_kind: dict[_Kind, list[_Matrix]] = defaultdict(list)
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                kind, tensors = self._kind_of(weight), (local(weight), local(weight.grad), momentum)
                stacked = (one.view(-1, *kind.shape) if weight.ndim > 2 else one[None] for one in tensors)
                by_kind[kind] += map(_Matrix, *stacked)
        for kind, matrices in by_kind.items():
            elements = min(_STACK_ELEMENTS_PER_WORKER * kind.replicas.size, _STACK_ELEMENTS)
            count = max(1, elements // math.prod(kind.shape)) * kind.holders.size
            for start in range(0, len(matrices), count):
                yield kind, matrices[start : start + count]

    def _kind_of(self, weight: Any) -> _Kind:
        shape, name = tuple(weight.shape[-2:]), self._group.kind_of(weight)
        holders, replicas, _ = self._group.holdings[name]
        if weight.ndim > 2:  # A stack of experts is sharded by expert, so each matrix is whole.
            return _Kind(shape, ProcessGroup(), replicas)
        if name == "tensor":
            return _Kind(shape, holders, replicas, self._group.layout.tensor, weight.placements[-1].dim)
        return _Kind(shape, holders, replicas)


def _orthogonalise_in_place(parts_TMRC: Tensor, kind: _Kind) -> None:
    """Replicas divide the work. An all-reduce over zeros takes the same memory on any number of workers."""
    replicas = kind.replicas
    matrices_MRC = torch.cat(parts_TMRC.unbind(), 1 + kind.dim) if kind.parts > 1 else parts_TMRC[0]
    own = slice(replicas.rank, None, replicas.size)
    done_MRC = orthogonalise(matrices_MRC[own])
    if replicas.size > 1:
        summed_MRC = matrices_MRC.new_zeros(matrices_MRC.shape)
        summed_MRC[own] = done_MRC
        done_MRC = replicas.all_reduce_sum(summed_MRC)
    for part_MRC, done in zip(parts_TMRC, done_MRC.chunk(kind.parts, 1 + kind.dim), strict=True):
        part_MRC.copy_(done)
