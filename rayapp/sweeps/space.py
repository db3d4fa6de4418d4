"""The recipes that a sweep may try, and whether it makes sense to."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from rayapp.errors import UserError
from rayapp.recipe import Draft, Recipe
from rayapp.recipe.loading import flat_keys, source_named_in
from rayapp.recipe.section import suggestion
from rayapp.recipe.sweep import Range, Sweep
from rayapp.sweeps.ledger import Values, identity
from rayapp.sweeps.ranges import points

MAX_TOKENIZATIONS = 32
_DEFAULT_POINTS = 9
_DEFAULT_REACH = 10
_UNSWEPT = ("name", "storage", "cluster", "tracking", "sweep", "evaluate", "quantize")
_DECIDING_EXAMPLES = (
    *("data.chat_template", "data.end_of_turn", "data.template_arguments", "data.special_tokens"),
    *("data.sequence_length", "data.split", "data.packing", "train.grpo.max_new_tokens"),
)

Refusals = Callable[[list[Recipe]], list[str | None]]
"""What is wrong with each recipe, if anything."""


class Space:
    """Making one refuses all that the recipe alone can show to be wrong."""

    def __init__(self, draft: Draft) -> None:
        given = draft.check()
        self.settings = _with_defaults(given.sweep or Sweep(), given.train.learning_rate)
        self.parameters = self.settings.parameters
        self.base = given.model_copy(update={"sweep": self.settings})
        self._draft = replace(
            draft, origin="", content={k: v for k, v in draft.content.items() if k != "sweep"}
        )
        self._origin = draft.origin
        for key in self.parameters:
            self._require_sweepable(key)
        self._valid = {key: self._valid_uses(key) for key in self.parameters}
        self._token_keys = [key for key in self.parameters if self._decides_tokens(key)]
        self._require_few_tokenizations()
        self._require_a_score()
        self.measure = self._steady_measure()
        """Validation metrics and their weights, to rank by where a swept key is a part of the loss."""

    def recipe(self, values: Values) -> Recipe:
        """At full length, without the sweep."""
        return self._draft.overridden(values).check()

    def tokenization(self, values: Values) -> Values:
        """Those of the values that decide which shards are read."""
        return {key: values[key] for key in self._token_keys}

    def tokenizations(self) -> list[Values]:
        lists = [points(self.parameters[key], 2) for key in self._token_keys]
        return [dict(zip(self._token_keys, one, strict=True)) for one in itertools.product(*lists)]

    def require_sound_models(self, refusals: Refusals) -> None:
        """Refuses a value with which no model can be made, whatever the other keys are."""
        keys = [
            key for key in self.parameters if self._bears_on(key, _model_settings) or key.startswith("model")
        ]
        uses = [(key, value, recipes) for key in keys for value, recipes in self._valid[key]]
        answers = iter(refusals([recipe for *_, recipes in uses for recipe in recipes]) if uses else ())
        for key, value, recipes in uses:
            if all(causes := list(itertools.islice(answers, len(recipes)))):
                raise self._mistake(key, f"{value!r:.80} is impossible. {causes[0]}")

    def keys_that_move_validation(self) -> list[str]:
        return [key for key in self.parameters if self._bears_on(key, _validation_settings)]

    def _valid_uses(self, key: str) -> list[tuple[Any, list[Recipe]]]:
        """Each listed value or end, in the recipe as written and with the other keys at either end."""
        extremes = [{name: points(span, 2)[end] for name, span in self.parameters.items()} for end in (0, -1)]
        uses = []
        for value in points(self.parameters[key], 2):
            recipes, causes = [], []
            for values in _distinct({**others, key: value} for others in ({}, *extremes)):
                try:
                    recipes.append(self.recipe(values))
                except UserError as error:
                    causes.append(error)
            if not recipes:
                raise self._mistake(key, f"{value!r:.80} is impossible. {causes[0]}")
            uses.append((value, recipes))
        self._require_fractions_allowed(key, uses[0][1][0])
        return uses

    def _require_fractions_allowed(self, key: str, recipe: Recipe) -> None:
        span, value = self.parameters[key], flat_keys(recipe.model_dump()).get(key)
        if (span.uniform or span.loguniform) and not isinstance(value, float | None):
            raise self._mistake(key, "it takes no fractions. Use integers, choice or grid.")

    def _bears_on(self, key: str, settings_of: Callable[[Recipe], object]) -> bool:
        """A value is tried alone where it can be, and that recipe comes first."""
        return any(settings_of(recipes[0]) != settings_of(self.base) for _, recipes in self._valid[key])

    def _decides_tokens(self, key: str) -> bool:
        """By its name and not its values, which may change from one command to the next."""
        if source := source_named_in(self._draft.content, key):
            return not f"{key}.".startswith(f"data.sources.{source}.weight.")
        deciding = ["tokenizer", "model.pretrained", "data.sources", "data.on_bad_record", "train.init_from"]
        deciding += ["data.order", "data.markers"] + ["data.split"] * (self.base.data.order != "rayapp")
        deciding += [] if self._draft.content.get("tokenizer") else ["model.architecture.vocab_size"]
        if self.base.train.spec.takes_examples:
            deciding += _DECIDING_EXAMPLES
        return any(f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.") for one in deciding)

    def _require_sweepable(self, key: str) -> None:
        section = key.partition(".")[0]
        if section in _UNSWEPT:
            raise self._mistake(key, f"'{section}' does not change what is learnt, so all trials share it.")
        if key == "train.objective":
            raise self._mistake(
                key, "trials are ranked by their loss, which means another thing in each objective."
            )
        if key.startswith("data.sources.") and not source_named_in(self._draft.content, key):
            name = key.split(".")[2]
            raise self._mistake(
                key, f"there is no source {name!r}.{suggestion(name, self.base.data.sources)}"
            )
        if self.settings.steps and key in ("train.steps", "train.epochs"):
            raise self._mistake(key, "sweep.steps gives all trials one length. Remove one of the two.")
        if whole := next((other for other in self.parameters if key.startswith(f"{other}.")), None):
            raise self._mistake(key, f"it is a part of {whole}, which is swept too.")

    def _require_few_tokenizations(self) -> None:
        for key in self._token_keys:
            if not self.parameters[key].listed:
                raise self._mistake(
                    key, "the data is tokenized for each value, so list them in grid or choice."
                )
        count = math.prod(len(points(self.parameters[key], 2)) for key in self._token_keys)
        if count > MAX_TOKENIZATIONS:
            raise self._mistake(
                self._token_keys[0],
                f"the data would be tokenized {count:,} times; the limit is {MAX_TOKENIZATIONS}.",
            )

    def _steady_measure(self) -> dict[str, float]:
        for key in self.parameters:
            if self._bears_on(key, _reward_definitions):
                raise self._mistake(
                    key, "trials with different rewards cannot be ranked. Sweep their weights."
                )
        if not (key := next((key for key in self.parameters if self._bears_on(key, _loss_settings)), "")):
            return {}
        if self.settings.rank_by:
            raise self._mistake(
                key, "it changes the loss, so trials are ranked over all sources. Remove sweep.rank_by."
            )
        if self.base.train.spec.samples:
            return {f"reward/{name}": one.weight for name, one in self.base.train.grpo.rewards.items()}
        return {"cross_entropy": -1} if self.base.train.spec.takes_conversations else {"accuracy": 1}

    def _require_a_score(self) -> None:
        name = self.settings.rank_by
        for data in (recipes[0].data for uses in self._valid.values() for _, recipes in uses):
            if name and name not in data.sources:
                raise UserError(
                    f"{self._origin}: sweep.rank_by: there is no source {name!r}.{suggestion(name, data.sources)}"
                )
            sources = [data.sources[name]] if name else data.sources.values()
            if not data.split_shares[1] and not any(source.validation for source in sources):
                raise UserError(
                    f"{self._origin}: trials are ranked by held-out loss, but nothing{f' of {name}' if name else ''} "
                    "is held out. Give data.split a validation share, or a source 'validation' files."
                )

    def _mistake(self, key: str, cause: str) -> UserError:
        return UserError(f"{self._origin}: sweep.parameters.{key}: {cause}")


def _with_defaults(sweep: Sweep, rate: float) -> Sweep:
    if sweep.parameters:
        return sweep.model_copy(update={"search": sweep.search or "random"})
    low, high = (float(f"{end:.3g}") for end in (rate / _DEFAULT_REACH, rate * _DEFAULT_REACH))
    return sweep.model_copy(
        update={
            "parameters": {"train.learning_rate": Range(loguniform=(low, high))},
            "search": sweep.search or "grid",
            "trials": sweep.trials or _DEFAULT_POINTS,
        }
    )


def _distinct(listed: Iterable[Values]) -> list[Values]:
    return list({identity(values): values for values in listed}.values())


def _reward_definitions(recipe: Recipe) -> object:
    return {name: one.model_dump(exclude={"weight"}) for name, one in recipe.train.grpo.rewards.items()}


def _loss_settings(recipe: Recipe) -> object:
    """Those that change what the held-out loss means."""
    return recipe.train.grpo.rewards if recipe.train.spec.samples else recipe.train.loss_settings


def _model_settings(recipe: Recipe) -> object:
    return recipe.model, recipe.tokenizer, recipe.data.sequence_length


def _validation_settings(recipe: Recipe) -> object:
    data = recipe.data
    held_out = {
        name: source.model_dump(exclude={"weight", "path"} if source.validation else {"weight"})
        for name, source in data.sources.items()
    }
    return recipe.tokenizer, held_out, data.sequence_length, data.split, recipe.train.eval_rows
