"""The `sweep` section."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from rayapp.recipe.section import Section, Text, count_or

MAX_TRIALS = 10_000
MAX_SWEPT_KEYS = 200

Listed = Annotated[list[Any], Field(min_length=1, max_length=MAX_TRIALS)]


class Range(Section):
    """The values of one swept key. A range includes both of its ends."""

    loguniform: tuple[float, float] | None = None
    """`[low, high]`, spread evenly over the logarithm. Both are above 0."""
    uniform: tuple[float, float] | None = None
    """`[low, high]`, spread evenly."""
    integers: tuple[int, ...] | None = None
    """`[low, high]` or `[low, high, step]`, in whole numbers."""
    choice: Listed | None = None
    """Values to sample from."""
    grid: Listed | None = None
    """Values that are all tried."""

    @field_validator("loguniform", "uniform", "integers", mode="before")
    @classmethod
    def _rising_ends(cls, ends: Any, info: Any) -> Any:
        if ends is None:
            return None
        whole = info.field_name == "integers"
        lengths, kinds = ((2, 3), {int}) if whole else ((2,), {int, float})
        forms = "[low, high] or [low, high, step] in whole numbers" if whole else "two numbers, [low, high]"
        if not isinstance(ends, list | tuple) or len(ends) not in lengths or set(map(type, ends)) - kinds:
            raise ValueError(f"give {forms}, not {ends!r:.80}.")
        if not all(abs(end) < 2**53 for end in ends) or not ends[0] < ends[1]:
            raise ValueError(f"{list(ends)!r:.80} is no range: the low end comes first, and both are finite.")
        if info.field_name == "loguniform" and ends[0] <= 0:
            raise ValueError(f"a logarithmic range lies above 0, and {list(ends)} does not. Use uniform.")
        if len(ends) == 3 and not 0 < ends[2] <= ends[1] - ends[0]:
            raise ValueError(f"the step must be above 0 and fit between the ends, unlike in {list(ends)}.")
        return ends

    def _conflicts(self) -> Iterator[str]:
        return self._exactly_one_of(*Range.model_fields)

    @property
    def listed(self) -> list[Any] | None:
        return self.choice or self.grid


class Sweep(Section):
    parameters: Annotated[dict[Text, Range], Field(max_length=MAX_SWEPT_KEYS)] = {}
    """Each key path to vary, with its range. Default: the learning rate."""
    search: Literal["random", "grid", "optuna"] | None = None
    """How values are chosen. Default: `random`, or `grid` without `parameters`."""
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    """The most trials. Default: the whole grid, or about 12; 9 without `parameters`."""
    steps: PositiveInt | None = None
    """A trial's length. Default: the run's own."""
    minutes: PositiveFloat | None = None
    """The most time, over all commands on this sweep."""
    concurrency: Annotated[PositiveInt | Literal["auto"], count_or("auto")] = "auto"
    """The most trials at once. `auto` is as many as fit; with Optuna, at most half of `trials`."""
    scheduler: Literal["asha", "none"] = "asha"
    """`asha` stops poor trials early, and `none` lets every trial reach its end."""
    first_rung: Annotated[float, Field(ge=0.001, lt=1)] = 0.15
    """The share of a trial after which it is first compared. Each later rung is twice as far."""
    reduction: Annotated[int, Field(ge=2)] = 3
    """One in this many trials passes a rung."""
    rank_by: Text | None = None
    """The source whose held-out loss is the score, or a task. Default: the plain mean over sources."""
    max_repeats: PositiveFloat | None = None
    """Rules out values with which the full run would see a source more often than this."""

    @field_validator("parameters", mode="before", json_schema_input_type=dict[Text, Range] | None)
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

    def _conflicts(self) -> Iterator[str]:
        if self.search != "optuna":
            lists = [one.listed if self.search == "grid" else one.grid for one in self.parameters.values()]
            if (points := math.prod(len(one) for one in lists if one)) > MAX_TRIALS:
                yield (
                    f"the grid has {points:,} points, and the limit is {MAX_TRIALS:,}. "
                    "Sample it with `choice` and random search."
                )
