"""Means over a step, besides its loss, such as the accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class MetricAccumulator:
    def __init__(self, names: Sequence[str]) -> None:
        self._added: dict[str, list[Tensor]] = {name: [] for name in names}

    def add(self, **values: Any) -> None:
        for name, some in values.items():
            self._added[name].append(torch.as_tensor(some).detach().double().flatten())

    def drain(self) -> list[float]:
        """A sum and a count for each name, which add up over workers."""
        totals = []
        for added in self._added.values():
            totals += [float(sum(some.sum() for some in added)), float(sum(map(len, added)))]
        self.clear()
        return totals

    def clear(self) -> None:
        for added in self._added.values():
            added.clear()

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        sums = zip(self._added, totals[::2], totals[1::2], strict=True)
        means = {name: total / count for name, total, count in sums if count}
        if "chosen_reward" in means and "rejected_reward" in means:
            means["margin"] = means["chosen_reward"] - means["rejected_reward"]
        return means
