"""Overrides with which a run that does not fit would. Each is traced before it is offered."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.loading import load_recipe
from rayapp.training.planning.estimate import Estimate
from rayapp.training.planning.sizing import Sizing
from rayapp.training.planning.target import Target

_MOST_SUGGESTIONS = 2
# Of a row's activations without recomputing, the least that each kind keeps. It spares hopeless traces.
_LEAST_KEPT = {False: 0.5, "selective": 0.2, True: 0}
_SHORTEST_ROW = 128
_MOST_WORKERS = 1 << 14

Overrides = list[str]


def suggest(sizing: Sizing, recipe: Recipe, target: Target, found: Estimate) -> list[Overrides]:
    """Those that cost the least come first. Only where none of them fits is the model's training changed."""
    search = _Search(sizing, recipe, target, found)
    return list(itertools.islice(search.same_training(), _MOST_SUGGESTIONS)) or list(search.other_training())


class _Search:
    def __init__(self, sizing: Sizing, recipe: Recipe, target: Target, found: Estimate) -> None:
        self._sizing, self._recipe, self._target = sizing, recipe, target
        whole = not (recipe.train.activation_checkpointing or found.untraceable)
        self._row_activations = whole * found.parts.get("activations", 0) // found.micro_batch_size
        train, parallelism = recipe.train, recipe.cluster.parallelism
        self._automatic = ["train.micro_batch_size=auto"] * (train.micro_batch_size not in ("auto", 1))
        kinds = [False, "selective", True]
        more = kinds[kinds.index(train.activation_checkpointing) + 1 :]
        self._recomputing = [[], *([f"train.activation_checkpointing={str(one).lower()}"] for one in more)]
        self._fsdp = ["cluster.parallelism=fsdp"] * (parallelism != "fsdp")
        hybrid = parallelism == "ddp" and 1 < target.team < target.workers
        self._layouts = [[], *[["cluster.parallelism=hybrid"]] * hybrid]
        self._layouts += [self._fsdp] * (bool(self._fsdp) and target.workers > target.shards(recipe))

    def same_training(self) -> Iterator[Overrides]:
        """For each layout, with the least recomputing that fits."""
        for layout in self._layouts:
            for recomputing in self._recomputing:
                if (overrides := self._automatic + layout + recomputing) and self._fits(overrides):
                    yield overrides
                    break

    def other_training(self) -> Iterator[Overrides]:
        recipe, target = self._recipe, self._target
        thrifty = self._automatic + self._layouts[-1] + self._recomputing[-1]
        if recipe.train.precision == "float32" and target.card and target.card.bfloat16:
            thrifty.append("train.precision=bfloat16")
            if self._fits(thrifty):
                yield thrifty
                return
        if recipe.model.pretrained and not recipe.model.lora and self._fits([*thrifty, "model.lora=true"]):
            yield [*thrifty, "model.lora=true"]
        workers, sharded = 2 * target.workers, list(dict.fromkeys(thrifty + self._fsdp))
        while target.card and workers <= _MOST_WORKERS:
            overrides = [*sharded, f"cluster.workers={workers}"]
            found = self._estimate(overrides, replace(target, workers=workers))
            if found and found.fits:
                yield overrides
            if found and (found.fits or found.peak_bytes - found.lasting_bytes > found.available_bytes):
                break
            workers *= 2
        length = recipe.data.sequence_length // 2
        while length >= _SHORTEST_ROW and (
            found := self._estimate([*thrifty, f"data.sequence_length={length}"])
        ):
            if found.fits:
                yield [*thrifty, f"data.sequence_length={length}"]
                break
            length //= 2 if found.peak_bytes < 4 * found.available_bytes else 4

    def _fits(self, overrides: Overrides) -> bool:
        found = self._estimate(overrides)
        return bool(found and found.fits)

    def _estimate(self, overrides: Overrides, target: Target | None = None) -> Estimate | None:
        """None if the weights and their state are too large already, or the settings do not go together."""
        target = target or self._target
        try:
            recipe = load_recipe(self._recipe.model_dump(exclude_unset=True), overrides)
            kept = _LEAST_KEPT[recipe.train.activation_checkpointing] * self._row_activations
            if kept + sum(self._sizing.lasting_parts(recipe, target).values()) > target.available_bytes(
                recipe, 0
            ):
                return None
            return self._sizing.estimate(recipe, target, max_micro_batch=1)
        except UserError:
            return None
