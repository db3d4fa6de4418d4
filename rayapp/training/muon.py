"""Muon (Jordan et al., 2024): momentum, orthogonalised. M: matrices, R: rows, C: columns, R <= C."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from rayapp.training.group import Group

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS_PER_WORKER = 1 << 26


def orthogonalise(matrices_MRC: Tensor) -> Tensor:
    """Keeps each matrix's singular vectors and brings its singular values near 1."""
    a, b, c = _NEWTON_SCHULZ
    x_MRC = matrices_MRC / matrices_MRC.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram_MRR = x_MRC @ x_MRC.mT
        x_MRC = torch.baddbmm(
            x_MRC, torch.baddbmm(gram_MRR, gram_MRR, gram_MRR, beta=b, alpha=c), x_MRC, beta=a
        )
    return x_MRC


class Muon:
    def __init__(
        self, weights: list[torch.nn.Parameter], weight_decay: float, dtype: torch.dtype, group: Group
    ) -> None:
        self._weight_decay, self._dtype, self._group = weight_decay, dtype, group
        self.state = {weight: {"momentum": torch.zeros_like(weight)} for weight in weights}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        group = self._group
        for stack in self._stacks():
            rows, columns = stack[0][0].shape
            # Every worker orthogonalises its share of the stack, padded with zeros to a common size.
            share_MRC = stack[0][0].new_zeros(-(-len(stack) // group.size), rows, columns, dtype=self._dtype)
            for index, (_, gradient, momentum) in enumerate(stack):
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                if index % group.size == group.rank:
                    share_MRC[index // group.size] = gradient.lerp(momentum, _MOMENTUM)
            shares = group.gather(orthogonalise(share_MRC))
            # Sized like a typical AdamW update (Liu et al., 2025), so one learning rate serves both.
            size = 0.2 * math.sqrt(columns)
            for index, (weight, _, _) in enumerate(stack):
                weight.mul_(1 - learning_rate * self._weight_decay)
                weight.add_(shares[index % group.size][index // group.size], alpha=-learning_rate * size)

    def _stacks(self) -> Iterator[list[tuple[Tensor, ...]]]:
        """Views of weight, gradient and momentum, laid wide and grouped by shape."""
        by_shape = defaultdict(list)
        for weight, state in self.state.items():
            if weight.grad is None:
                continue
            tensors = (one.view(-1, *weight.shape[-2:]) for one in (weight, weight.grad, state["momentum"]))
            for views in zip(*tensors, strict=True):
                wide = tuple(view.T if view.shape[0] > view.shape[1] else view for view in views)
                by_shape[wide[0].shape].append(wide)
        for shape, matrices in by_shape.items():
            count = max(1, _STACK_ELEMENTS_PER_WORKER // shape.numel()) * self._group.size
            yield from (matrices[start : start + count] for start in range(0, len(matrices), count))
