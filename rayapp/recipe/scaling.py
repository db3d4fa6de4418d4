"""The `scaling` section."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PositiveFloat

from rayapp.recipe.section import Section, Text
from rayapp.recipe.train_values import TokenCount

MIN_LEVELS = 3
"""The fewest sizes and lengths that tell a power law from a constant plus a power law."""

Width = Annotated[int, Field(gt=0, le=1 << 17, multiple_of=8)]


class Scaling(Section):
    widths: Annotated[list[Width], Field(max_length=20)] | None = None
    """The hidden size of each model, in multiples of 8. Default: up to five, from a quarter of the recipe's to all of it."""
    scale_depth: bool = True
    """Whether the number of layers follows the width."""
    tokens: Annotated[list[TokenCount], Field(max_length=20)] | None = None
    """The lengths that each model is trained for. Default: four, from an eighth of the recipe's to all of it."""
    learning_rates: Annotated[list[PositiveFloat], Field(min_length=1, max_length=20)] | None = None
    """The rates that each model is trained with. Default: half, once and twice the recipe's."""
    extra_rates: Annotated[int, Field(ge=0, le=5)] = 2
    """The most rates that are added for a width whose best is the lowest or highest tried."""
    flops: PositiveFloat | None = None
    """The budget to write a recipe for. Default: four times the largest rung's."""
    gpu_hours: PositiveFloat | None = None
    """In place of `flops`, the budget in hours of one `gpu`."""
    gpu: Text | None = None
    """The card that `gpu_hours` are of, such as `H100`."""
    share_of_peak: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of that card's peak FLOPs that the run is assumed to reach."""

    def _conflicts(self) -> Iterator[str]:
        for key in ("widths", "tokens"):
            if (values := getattr(self, key)) is not None and len(set(values)) < MIN_LEVELS:
                yield f"a fit needs {MIN_LEVELS} different {key!r} or more, not {values}."
        if self.flops and self.gpu_hours:
            yield "give 'flops' or 'gpu_hours', not both (scaling.flops=null removes one)."
        if self.gpu_hours and not self.gpu:
            yield "'gpu_hours' need a card, as in scaling.gpu=H100."
