"""The recipes that a sweep may try, and the checks of its swept keys."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from rayapp.errors import UserError
from rayapp.recipe import Draft, Recipe
from rayapp.recipe.curation import DATA_RULES, SOURCE_RULES
from rayapp.recipe.evaluation import Tasks, task_metric
from rayapp.recipe.loading import flat_keys, source_named_in
from rayapp.recipe.objective_settings import CALL_KEYS
from rayapp.recipe.schedule import UNUSED_IN_COOLDOWN
from rayapp.recipe.section import suggestion
from rayapp.recipe.sweep import Range, Sweep
from rayapp.runs.changes import changes
from rayapp.sweeps.folder import Values
from rayapp.sweeps.ranges import distinct, points

MAX_TOKENIZATIONS = 32
_DEFAULT_POINTS = 9
_DEFAULT_RATE_FACTOR = 10
_UNSWEPT = ("name", "storage", "cluster", "tracking", "sweep", "scaling", "evaluate", "quantize")
_EXAMPLE_KEYS = (
    *("data.chat_template", "data.end_of_turn", "data.template_arguments", "data.special_tokens"),
    *("data.sequence_length", "data.split", "data.packing", "train.grpo.max_new_tokens"),
    "train.grpo.tools.functions",
)
_THRESHOLD = re.compile(r"data\.sources\..+\.(max_tokens|filters\.\w+\.(min|max)_\w+|keep\..+\.(min|max))")
_LENGTHS = ("train.steps", "train.epochs", "train.tokens", "train.cooldown")
_FIXED_ON_RESUMING = ("steps", "first_rung", "reduction", "rank_by", "max_repeats")


class Space:
    """The search space. Making one checks each swept key and value, as far as the recipe alone allows."""

    def __init__(self, draft: Draft) -> None:
        given = draft.check()
        self.settings = _with_defaults(given.sweep or Sweep(), given.train.learning_rate)
        self.parameters = self.settings.parameters
        self.base = given.model_copy(update={"sweep": self.settings})
        content = {key: value for key, value in draft.content.items() if key != "sweep"}
        self._draft, self._origin = replace(draft, origin="", content=content), draft.origin
        for key in self.parameters:
            if cause := self._why_unsweepable(key):
                raise self._error(key, cause)
        self._valid = {key: self._valid_recipes(key) for key in self.parameters}
        self._token_keys = [key for key in self.parameters if self._decides_tokens(key)]
        self._require_few_tokenizations()
        self.task = ranking_task(self.base)
        """The `TASK/METRIC` that ranks trials, if one does."""
        if self.base.best_task:
            raise UserError(
                f"{self._origin}: trials are not scored as they train, so train.keep_best takes no task in a sweep."
            )
        if not self.task:
            self._require_a_score()
        self.metric_weights = {} if self.task else self._metric_weights()
        """The validation metrics that rank trials if a swept key changes the loss, and otherwise empty."""

    def recipe(self, values: Values) -> Recipe:
        """The full-length recipe with these values, and without its `sweep` section."""
        return self._draft.overridden(values).check()

    def recipe_for_each_value(self) -> list[Recipe]:
        """Between them, these have each listed value and each end of a range."""
        return [recipes[0] for uses in self._valid.values() for _, recipes in uses]

    def tokenization(self, values: Values) -> Values:
        """The values that decide which shards are read."""
        return {key: values[key] for key in self._token_keys}

    def tokenizations(self) -> list[Values]:
        """Those that are prepared before any trial. Other values of a threshold are selected when they are drawn."""
        lists = {key: points(self.parameters[key], 2) for key in self._token_keys}
        if math.prod(map(len, lists.values())) > MAX_TOKENIZATIONS:
            lists |= {key: values[:1] for key, values in lists.items() if _THRESHOLD.fullmatch(key)}
        return [dict(zip(lists, one, strict=True)) for one in itertools.product(*lists.values())]

    def curated_sources(self) -> set[str]:
        """Those that any trial has a rule for. All trials hold out the same documents of them."""
        return {name for recipe in (self.base, *self.recipe_for_each_value()) for name in recipe.data.curated}

    def require_valid_models(self, errors_of: Callable[[list[Recipe]], list[str | None]]) -> None:
        """Refuse a value with which no model can be built, whatever the other keys are."""
        affecting = self._keys_affecting(attrgetter("model", "tokenizer", "data.sequence_length"))
        keys = [key for key in self.parameters if key in affecting or key.startswith("model")]
        uses = [(key, value, recipes) for key in keys for value, recipes in self._valid[key]]
        answers = iter(errors_of([recipe for *_, recipes in uses for recipe in recipes]) if uses else ())
        for key, value, recipes in uses:
            if all(causes := list(itertools.islice(answers, len(recipes)))):
                raise self._error(key, f"{value!r:.80} is impossible. {causes[0]}")

    def require_comparable(self, earlier: Recipe) -> None:
        """Refuse to resume a sweep if new trials could not be ranked with those of its `earlier` recipe."""
        assert earlier.sweep
        old, new, swept = earlier.sweep, self.settings, sorted(self.parameters)
        found: list[tuple[str, Any, Any]] = [
            ("the swept keys", sorted(old.parameters), swept),
            *((f"sweep.{key}", getattr(old, key), getattr(new, key)) for key in _FIXED_ON_RESUMING),
            ("train.eval_rows", earlier.train.eval_rows, self.base.train.eval_rows),
            *[("evaluate.tasks", earlier.evaluate.tasks, self.base.evaluate.tasks)] * bool(self.task),
            *changes(earlier, self.base),
        ]
        for key, before, after in found:
            if before != after and not any(f"{key}.".startswith(f"{one}.") for one in swept):
                raise UserError(
                    f"Changing {key} from {before!r:.80} to {after!r:.80} would make new trials incomparable with "
                    f"those that the sweep {self.base.name!r} has run. Choose another name to start afresh."
                )

    def keys_that_change_validation(self) -> list[str]:
        return [] if self.task else self._keys_affecting(_validation_settings)

    def _valid_recipes(self, key: str) -> list[tuple[Any, list[Recipe]]]:
        """Try each listed value or end of a key in the recipe as written, and with the others at either end."""
        extremes = [{name: points(span, 2)[end] for name, span in self.parameters.items()} for end in (0, -1)]
        uses = []
        for value in points(self.parameters[key], 2):
            recipes, causes = [], []
            for values in distinct({**others, key: value} for others in ({}, *extremes)):
                try:
                    recipes.append(self.recipe(values))
                except UserError as error:
                    causes.append(error)
            if not recipes:
                raise self._error(key, f"{value!r:.80} is impossible. {causes[0]}")
            uses.append((value, recipes))
        span, checked = self.parameters[key], flat_keys(uses[0][1][0].model_dump()).get(key)
        if (span.uniform or span.loguniform) and not isinstance(checked, float | None):
            raise self._error(key, "it takes no fractions. Use integers, choice or grid.")
        return uses

    def _keys_affecting(self, settings_of: Callable[[Recipe], object]) -> list[str]:
        """A value's first recipe differs from the base in that value alone, if that is valid."""
        return [
            key
            for key, uses in self._valid.items()
            if any(settings_of(recipes[0]) != settings_of(self.base) for _, recipes in uses)
        ]

    def _decides_tokens(self, key: str) -> bool:
        """Go by the key's name, since its values may change when the sweep is resumed."""
        if source := source_named_in(self._draft.content, key):
            return not f"{key}.".startswith(f"data.sources.{source}.weight.")
        deciding = ["tokenizer", "model.pretrained", "data.sources", "data.on_bad_record", "train.init_from"]
        deciding += [
            "data.order",
            "data.markers",
            "train.distill.teacher",
            *(f"data.{one}" for one in DATA_RULES),
        ]
        deciding += ["data.split"] * bool(self.base.data.order != "rayapp" or self.curated_sources())
        deciding += [] if self._draft.content.get("tokenizer") else ["model.architecture.vocab_size"]
        if self.base.train.spec.takes_examples:
            deciding += _EXAMPLE_KEYS
        return any(f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.") for one in deciding)

    def _why_unsweepable(self, key: str) -> str | None:
        if (section := key.partition(".")[0]) in _UNSWEPT:
            return f"'{section}' does not change what is learnt, so all trials share it."
        if key == "train.objective":
            return "trials are ranked by their loss, which means another thing in each objective."
        if key.startswith("data.sources.") and not source_named_in(self._draft.content, key):
            name = key.split(".")[2]
            return f"there is no source {name!r}.{suggestion(name, self.base.data.sources)}"
        if self.settings.steps and key in _LENGTHS:
            return "sweep.steps gives all trials one length. Remove one of the two."
        swept = self.parameters.get("train.cooldown")
        cools_down = all(points(swept, 2) if swept else [self.base.train.cooldown])
        if cools_down and key.removeprefix("train.") in UNUSED_IN_COOLDOWN:
            return (
                "it has no effect in a cooldown, which begins at its parent's rate. "
                "Sweep another key, such as train.cooldown or train.final_learning_rate_fraction."
            )
        whole = next((other for other in self.parameters if key.startswith(f"{other}.")), None)
        return whole and f"it is a part of {whole}, which is swept too."

    def _require_few_tokenizations(self) -> None:
        keys = [key for key in self._token_keys if not _THRESHOLD.fullmatch(key)]
        if ranged := [key for key in keys if not self.parameters[key].listed]:
            cause = "the data is tokenized for each value, so list them in grid or choice."
            raise self._error(ranged[0], cause)
        if (count := math.prod(len(points(self.parameters[key], 2)) for key in keys)) > MAX_TOKENIZATIONS:
            cause = f"the data would be tokenized {count:,} times; the limit is {MAX_TOKENIZATIONS}."
            raise self._error(keys[0], cause)

    def _metric_weights(self) -> dict[str, float]:
        if keys := self._keys_affecting(_reward_definitions):
            raise self._error(keys[0], "trials with different rewards cannot be ranked. Sweep their weights.")
        if not (keys := self._keys_affecting(_loss_settings)):
            return {}
        if self.settings.rank_by:
            cause = "it changes the loss, so trials are ranked over all sources. Remove sweep.rank_by."
            raise self._error(keys[0], cause)
        if self.base.train.spec.samples:
            return {f"reward/{name}": one.weight for name, one in self.base.train.grpo.rewards.items()}
        return {"cross_entropy": -1} if self.base.train.spec.takes_conversations else {"accuracy": 1}

    def _require_a_score(self) -> None:
        name = self.settings.rank_by
        for data in (recipes[0].data for uses in self._valid.values() for _, recipes in uses):
            if name and name not in data.sources:
                hint = suggestion(name, data.sources)
                raise UserError(f"{self._origin}: sweep.rank_by: there is no source {name!r}.{hint}")
            sources = [data.sources[name]] if name else data.sources.values()
            if not data.split_shares[1] and not any(source.validation for source in sources):
                raise UserError(
                    f"{self._origin}: trials are ranked by held-out loss, but nothing{f' of {name}' if name else ''} "
                    "is held out. Give data.split a validation share, or a source 'validation' files."
                )

    def _error(self, key: str, cause: str) -> UserError:
        return UserError(f"{self._origin}: sweep.parameters.{key}: {cause}")


def ranking_task(recipe: Recipe) -> str | None:
    """What `sweep.rank_by` names, unless it is a source or a misspelling of one."""
    name = recipe.sweep and recipe.sweep.rank_by
    if not name or name in recipe.data.sources:
        return None
    misspelt = (
        not recipe.evaluate.tasks
        and "/" not in name
        and (suggestion(name, recipe.data.sources, 0.7) or not find_spec("lm_eval"))
    )
    return None if misspelt else task_metric(name)


def ranking_settings(recipe: Recipe, name: str) -> Tasks:
    """Those of `evaluate.tasks` if there are any, or else that task alone with the defaults."""
    return recipe.evaluate.tasks or Tasks(names=[name.partition("/")[0]])


def _with_defaults(sweep: Sweep, rate: float) -> Sweep:
    if sweep.parameters:
        return sweep.model_copy(update={"search": sweep.search or "random"})
    low, high = (float(f"{end:.3g}") for end in (rate / _DEFAULT_RATE_FACTOR, rate * _DEFAULT_RATE_FACTOR))
    rates = {"train.learning_rate": Range(loguniform=(low, high))}
    search, trials = sweep.search or "grid", sweep.trials or _DEFAULT_POINTS
    return sweep.model_copy(update={"parameters": rates, "search": search, "trials": trials})


def _reward_definitions(recipe: Recipe) -> object:
    return {
        name: one.model_dump(exclude={"weight", *CALL_KEYS})
        for name, one in recipe.train.grpo.rewards.items()
    }


def _loss_settings(recipe: Recipe) -> object:
    """The settings that change what the held-out loss means."""
    return recipe.train.grpo.rewards if recipe.train.spec.samples else recipe.train.loss_settings


def _validation_settings(recipe: Recipe) -> object:
    data = recipe.data
    held_out = {
        name: source.model_dump(exclude={"weight", *SOURCE_RULES, *["path"] * bool(source.validation)})
        for name, source in data.sources.items()
    }
    return recipe.tokenizer, held_out, data.sequence_length, data.split, recipe.train.eval_rows
