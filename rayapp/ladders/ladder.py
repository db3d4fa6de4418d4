"""A ladder as a sweep's search space: its widths, lengths and learning rates, with their defaults."""

from dataclasses import replace
from typing import Any, Protocol

from rayapp.errors import UserError
from rayapp.recipe import Draft, Recipe
from rayapp.recipe.scaling import MIN_LEVELS, Scaling
from rayapp.recipe.schedule import BatchSchedule, steps_before_decay, warmup_steps
from rayapp.sweeps.folder import Values
from rayapp.sweeps.space import Space

RATE, STEPS = "train.learning_rate", "train.steps"
_WIDTH_SHARES = (1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
_RATE_FACTORS = (1 / 2, 1, 2)
_DEFAULT_LENGTHS = 4


class Shapes(Protocol):
    """An architecture at any width."""

    width: int
    width_key: str

    def nearest_width(self, width: float) -> int: ...

    def resized(self, width: int) -> dict[str, Any]: ...


class Ladder(Space):
    def __init__(self, draft: Draft, shapes: Shapes, longest: int, earlier: Recipe | None) -> None:
        """`longest` is the recipe's own length in steps, and `earlier` the recipe of a ladder that is resumed."""
        given = draft.check()
        scaling, train = given.scaling or Scaling(), given.train
        self.shapes, self.width_key = shapes, f"model.architecture.{shapes.width_key}"
        widths = scaling.widths or [shapes.nearest_width(shapes.width * share) for share in _WIDTH_SHARES]
        rates = scaling.learning_rates or [train.learning_rate * factor for factor in _RATE_FACTORS]
        self.widths, self.rates = sorted(set(widths)), sorted({float(f"{rate:.6g}") for rate in rates})
        self.lengths = _lengths(given, scaling, longest)
        for key, values in ("widths", self.widths), ("tokens", self.lengths):
            if len(values) < MIN_LEVELS:
                raise UserError(
                    f"{draft.origin}: a fit needs {MIN_LEVELS} different scaling.{key} or more, and this recipe "
                    f"gives {len(values)}. List some that lie further apart."
                )
        warmup = train.warmup_steps
        if warmup is None:  # One warm-up serves all lengths, since they share their first steps.
            warmup = earlier.train.warmup_steps if earlier else warmup_steps(train, 2 * self.lengths[0])
        filled = {"widths": self.widths, "learning_rates": self.rates}
        self.scaling = scaling.model_copy(
            update=filled | {"tokens": [tokens_after(given, steps) for steps in self.lengths]}
        )
        shared = {
            "tokenizer": given.model_dump()["tokenizer"],
            STEPS: self.lengths[-1],
            "train.tokens": None,
            "train.epochs": None,
            "train.schedule": "constant_then_decay",
            "train.warmup_steps": warmup,
            "train.keep_best": False,
            "train.early_stop": None,
        }
        sections = {"scaling": self.scaling.model_dump(), "sweep": self._as_sweep(given)}
        super().__init__(draft.overridden(shared | sections))
        content = {key: value for key, value in self._draft.content.items() if key != "scaling"}
        self._draft: Draft = replace(self._draft, content=content)
        if not 0 < self.branch_step(self.lengths[0]) < self.lengths[0]:
            raise UserError(
                f"{draft.origin}: the shortest rung, of {self.lengths[0]:,} steps, needs steps before its cooldown "
                "and in it. Raise scaling.tokens, or change train.warmup_steps or train.decay_fraction."
            )

    def recipe(self, values: Values) -> Recipe:
        resized = self.shapes.resized(values[self.width_key]) if self.width_key in values else {}
        return super().recipe(values | {f"model.architecture.{key}": one for key, one in resized.items()})

    def values(self, width: int, rate: float, steps: int) -> Values:
        return {self.width_key: width, RATE: rate, STEPS: steps}

    def branch_step(self, steps: int) -> int:
        """The last step before a rung's cooldown, from which the next longer one goes on."""
        return steps_before_decay(self.base.train, steps)

    def _as_sweep(self, given: Recipe) -> dict[str, Any]:
        axes: dict[str, list[Any]] = {self.width_key: self.widths, RATE: self.rates, STEPS: self.lengths}
        sweep = given.sweep.model_dump(include={"minutes", "concurrency", "rank_by"}) if given.sweep else {}
        if sweep.get("rank_by") not in given.data.sources:
            sweep["rank_by"] = None
        if sweep.get("concurrency", "auto") == "auto":  # The lengths of one model and rate run in turn.
            sweep["concurrency"] = len(self.widths) * len(self.rates)
        parameters = {key: {"grid": values} for key, values in axes.items()}
        return sweep | {"parameters": parameters, "search": "grid", "scheduler": "none"}


def tokens_after(recipe: Recipe, steps: int) -> int:
    return BatchSchedule(recipe.train).rows_after(steps) * recipe.data.sequence_length


def steps_for(recipe: Recipe, tokens: int) -> int:
    """The fewest steps that take this many tokens."""
    return BatchSchedule(recipe.train).steps_for(-(-tokens // recipe.data.sequence_length))


def _lengths(recipe: Recipe, scaling: Scaling, longest: int) -> list[int]:
    if scaling.tokens:
        return sorted({steps_for(recipe, tokens) for tokens in scaling.tokens})
    # A cooldown has one step at least, and a warm-up takes half of a rung at most.
    shortest = max(longest / 8, 2 * (recipe.train.warmup_steps or 0), 1 / (recipe.train.decay_fraction or 1))
    ratio = max(1, longest / shortest) ** (1 / (_DEFAULT_LENGTHS - 1))
    return sorted({round(longest / ratio**power) for power in range(_DEFAULT_LENGTHS)})
