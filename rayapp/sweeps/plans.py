"""Turn a trial's values into a run: its shortened recipe, its shards, its rungs and how it is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rayapp.data.order.streaming import AnyOrder, order_of
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import steps_before_decay, warmup_steps
from rayapp.runs.folder import Frozen
from rayapp.sweeps.asha import rung_steps
from rayapp.sweeps.folder import Trial, Values, identity
from rayapp.sweeps.space import Space


@dataclass(frozen=True)
class TrialPlan:
    recipe: Recipe
    corpus: Corpus
    steps: int
    rungs: dict[int, int]
    """The rung of each step at which trials are compared."""
    scale: dict[str, float]
    """For each scored source, the factor that makes its loss comparable between tokenizers."""
    metric_weights: dict[str, float]
    task: str | None = None
    """The `TASK/METRIC` of its finished model that is its score. Validation then gives none."""

    def score(self, losses: dict[str, float], metrics: dict[str, float]) -> float:
        if self.metric_weights:
            # A reward that applies to no held-out completion has no metric.
            return -sum(metrics.get(name, 0) * weight for name, weight in self.metric_weights.items())
        return fmean(losses[name] * factor for name, factor in self.scale.items())

    def has_diverged(self, score: float, first_loss: float) -> bool:
        """Whether the model has blown up although its loss is finite."""
        if not self.recipe.train.spec.predicts_tokens:  # Other losses have no such ceiling.
            return False
        guessing = math.log(self.corpus.tokenizer.vocab_size) * max(self.scale.values())
        return score > 2 * max(guessing, first_loss)


class TrialPlanner:
    def __init__(
        self, space: Space, corpora: dict[str, Corpus], select: Callable[[Values], Corpus] | None = None
    ) -> None:
        """`select` makes the corpus of values that `corpora` lacks, or raises a UserError with the reason for none."""
        self.space, self._corpora, self._select = space, corpora, select

    def plan(self, trial: Trial) -> TrialPlan:
        settings, corpus = self.space.settings, self._corpus(trial.values)
        name = f"{self.space.base.name:.180}-{trial.name}"
        recipe = self.space.recipe(trial.values | self.trial_overrides(trial.values) | {"name": name})
        order = order_of(recipe, corpus)
        warmup = 0 if recipe.train.cooldown else warmup_steps(recipe.train, order.steps)
        rungs = rung_steps(settings, Frozen(recipe, corpus).branch_step, warmup, order.steps)
        if self.space.task:
            return TrialPlan(recipe, corpus, order.steps, {}, {}, {}, self.space.task)
        scale = {
            name: self._token_ratio(name, corpus) if recipe.train.spec.predicts_tokens else 1.0
            for name in self._scored(order)
        }
        return TrialPlan(recipe, corpus, order.steps, rungs, scale, self.space.metric_weights)

    def trial_overrides(self, values: Values) -> dict[str, Any]:
        """The overrides that give the recipe a trial's length, with its schedules in proportion."""
        if not (steps := self.space.settings.steps):
            return {}
        recipe, corpus = self.space.recipe(values), self._corpus(values)
        first, full = Frozen(recipe, corpus).branch_step, order_of(recipe, corpus).steps

        def scaled(step: int) -> int:
            if step <= first:
                return step
            return first + max(1, round((step - first) * (steps - first) / (full - first)))

        overrides: dict[str, Any] = {"train.steps": steps}
        overrides |= {f"train.{key}": None for key in ("epochs", "tokens") if getattr(recipe.train, key)}
        if recipe.train.cooldown:
            overrides["train.cooldown"] = steps - first
        if len(sizes := sorted(recipe.train.batch_sizes.items())) > 1:
            overrides["train.batch_size"] = {scaled(step): size for step, size in sizes}
        if recipe.train.warmup_steps or first:
            overrides["train.warmup_steps"] = scaled(warmup_steps(recipe.train, full))
        if first and recipe.train.schedule == "constant_then_decay":
            constant = scaled(steps_before_decay(recipe.train, full))
            overrides["train.decay_fraction"] = max(0, 1 - constant / steps)
        for name, source in recipe.data.sources.items():
            if len(schedule := sorted(source.weight_schedule.items())) > 1:
                overrides[f"data.sources.{name}.weight"] = {scaled(step): weight for step, weight in schedule}
        return overrides

    def most_repeated(self, values: Values) -> tuple[str, float]:
        """The source that the full-length run would repeat most, and how often."""
        return _most_repeated(order_of(self.space.recipe(values), self._corpus(values)))

    def skip_reason(self, values: Values) -> str | None:
        """Why these values are not worth a trial, or do not go together."""
        settings = self.space.settings
        try:
            recipe = self.space.recipe(values)
            order = order_of(recipe, self._corpus(values))
        except UserError as error:
            return str(error)
        if min(order.steps, settings.steps or order.steps) <= (
            first := Frozen(recipe, self._corpus(values)).branch_step
        ):
            return f"train.steps and sweep.steps count from step 1, so a branch needs more than {first:,}."
        if (
            settings.steps
            and not recipe.train.cooldown
            and steps_before_decay(recipe.train, order.steps) < first
        ):
            return (
                f"The learning rate is already decaying at step {first:,}, so a shorter branch would have other "
                "rates. Remove sweep.steps, or branch before the decay of constant_then_decay."
            )
        if not (self.space.task or self._scored(order)):
            return f"{settings.rank_by or 'The data'} is too small to hold a row out. Lower data.sequence_length."
        name, repeats = _most_repeated(order)
        if settings.max_repeats and repeats > settings.max_repeats:
            return f"The full run would see {name} {repeats:,.2f} times, and sweep.max_repeats is {settings.max_repeats:g}."
        return None

    def _corpus(self, values: Values) -> Corpus:
        values = self.space.tokenization(values)
        if (key := identity(values)) not in self._corpora:
            if not self._select:
                raise UserError("These values do not go together.")
            self._corpora[key] = self._select(values)
        return self._corpora[key]

    def _scored(self, order: AnyOrder) -> list[str]:
        wanted = self.space.settings.rank_by
        return [name for name, one in order.sources.items() if one.validation_rows and wanted in (None, name)]

    def _token_ratio(self, name: str, corpus: Corpus) -> float:
        """A tokenizer that cuts the same text finer has a lower loss for each token, and is no better for it."""
        sources = [one.sources.get(name) for one in (corpus, next(iter(self._corpora.values())))]
        own, first = ((source.validation or source.train) if source else [] for source in sources)
        if [(one.files, one.documents) for one in own] != [(one.files, one.documents) for one in first]:
            return 1.0
        return sum(shard.tokens for shard in own) / sum(shard.tokens for shard in first)


def _most_repeated(order: AnyOrder) -> tuple[str, float]:
    return max(order.repeats().items(), key=lambda source: source[1])
