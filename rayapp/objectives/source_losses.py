"""A step's training loss by source. N: terms of the loss, such as trained tokens or pairs."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


class SourceLosses:
    """Leaves each micro-batch's losses on the device until the step ends, so that none waits for it."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """Every worker gives the same names in the same order. Without any, nothing is collected."""
        self._numbers = {name: number for number, name in enumerate(names)}
        self._losses: list[Tensor] = []
        self._spans: list[tuple[str, int]] = []

    def add(self, losses_N: Tensor, sources: Sequence[str], counts: Iterable[int]) -> None:
        """The first `counts[0]` losses belong to `sources[0]`, and so on."""
        if self._numbers and sources:
            self._losses.append(losses_N.detach())
            self._spans += zip(sources, counts, strict=True)

    def drain(self) -> list[float]:
        """Returns a sum and a count for each source, ready for an all-reduce, and starts anew."""
        totals, start = np.zeros((len(self._numbers), 2)), 0
        if self._losses:
            losses_N = torch.cat(self._losses).cpu().double().numpy()
            for source, count in self._spans:
                totals[self._numbers[source]] += losses_N[start : start + count].sum(), count
                start += count
        self._losses, self._spans = [], []
        return totals.ravel().tolist()

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        """For the sources that have a term in the step. In a skipped step, some may lack a finite loss."""
        sums = zip(self._numbers, totals[::2], totals[1::2], strict=True)
        return {name: total / count for name, total, count in sums if count and np.isfinite(total)}
