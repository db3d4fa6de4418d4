"""The keys of the `sweep` section. docs/sweeps.md describes them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from rayapp.recipe.section import Section, Text, count_or

MAX_TRIALS = 10_000
MAX_SWEPT_KEYS = 200

Listed = Annotated[list[Any], Field(min_length=1, max_length=MAX_TRIALS)]


class Range(Section):
    """Both ends belong to it."""

    loguniform: tuple[float, float] | None = None
    uniform: tuple[float, float] | None = None
    integers: tuple[int, ...] | None = None
    choice: Listed | None = None
    grid: Listed | None = None

    @field_validator("loguniform", "uniform", "integers", mode="before")
    @classmethod
    def _rising_ends(cls, ends: Any, info: Any) -> Any:
        if ends is None:
            return None
        whole = info.field_name == "integers"
        lengths, kinds = ((2, 3), (int,)) if whole else ((2,), (int, float))
        if not (
            isinstance(ends, list | tuple) and len(ends) in lengths and all(type(e) in kinds for e in ends)
        ):
            forms = (
                "[low, high] or [low, high, step] in whole numbers" if whole else "two numbers, [low, high]"
            )
            raise ValueError(f"give {forms}, not {ends!r:.80}.")
        if not all(abs(end) < 2**53 for end in ends) or not ends[0] < ends[1]:
            raise ValueError(f"{list(ends)!r:.80} is no range: the low end comes first, and both are finite.")
        if info.field_name == "loguniform" and ends[0] <= 0:
            raise ValueError(f"a logarithmic range lies above 0, and {list(ends)} does not. Use uniform.")
        if len(ends) == 3 and not 0 < ends[2] <= ends[1] - ends[0]:
            raise ValueError(f"the step must be above 0 and fit between the ends, unlike in {list(ends)}.")
        return ends

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}.")
        return self

    @property
    def listed(self) -> list[Any] | None:
        return self.choice or self.grid


class Sweep(Section):
    parameters: Annotated[dict[Text, Range], Field(max_length=MAX_SWEPT_KEYS)] = {}
    search: Literal["random", "grid", "optuna"] | None = None
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    concurrency: Annotated[int | Literal["auto"], count_or("auto")] = "auto"
    scheduler: Literal["asha", "none"] = "asha"
    first_rung: Annotated[float, Field(ge=0.001, lt=1)] = 0.15
    reduction: Annotated[int, Field(ge=2)] = 3
    rank_by: Text | None = None
    max_repeats: PositiveFloat | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _each_has_a_kind(cls, parameters: Any) -> Any:
        for key, given in parameters.items() if isinstance(parameters, dict) else ():
            if not isinstance(given, dict | Range):
                raise ValueError(f"say how {key} varies, as in {{grid: [1, 2]}} or {{uniform: [0, 1]}}.")
            if isinstance(given, dict) and any(isinstance(inner, dict) for inner in given.values()):
                raise ValueError(
                    f"under {key}, write each key whole, as in train.learning_rate: {{grid: […]}}."
                )
        return {} if parameters is None else parameters

    @model_validator(mode="after")
    def _grid_within_limit(self) -> Self:
        if self.search != "optuna":
            lists = [one.listed if self.search == "grid" else one.grid for one in self.parameters.values()]
            if (points := math.prod(len(one) for one in lists if one)) > MAX_TRIALS:
                raise ValueError(
                    f"the grid has {points:,} points, and the limit is {MAX_TRIALS:,}. "
                    "Sample it with `choice` and random search."
                )
        return self
