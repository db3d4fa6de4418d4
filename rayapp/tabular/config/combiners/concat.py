"""The `concat` combiner puts the encoders' outputs side by side."""

from typing import Any

from rayapp.tabular.config.layers import FullyConnected


class Concat(FullyConnected):
    def build(self, widths: list[int]) -> Any:
        import torch

        class ConcatCombiner(torch.nn.Module):
            width = sum(widths)

            def forward(self, encoded: list[torch.Tensor]) -> torch.Tensor:
                return torch.cat(encoded, 1)

        return ConcatCombiner()
