"""Finds overrides that make a run fit in memory. Each is traced before it is offered."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from rayapp.errors import UserError
from rayapp.recipe import Recipe, load_recipe
from rayapp.training.planning.automatic import choose
from rayapp.training.planning.estimate import Choice, Estimate
from rayapp.training.planning.estimator import MemoryEstimator
from rayapp.training.planning.target import Target

_MAX_SUGGESTIONS, _MIN_SEQUENCE_LENGTH, _MAX_WORKERS = 2, 128, 1 << 14
# The least share of a row's activations that each mode of activation checkpointing keeps.
_MIN_KEPT = {False: 0.5, "selective": 0.2, True: 0}

Overrides = list[str]


def suggest(estimator: MemoryEstimator, recipe: Recipe, target: Target, found: Estimate) -> list[Overrides]:
    """The cheapest come first. Overrides that change the training are offered only if no others fit."""
    search = _Search(estimator, recipe, target, found)
    return list(itertools.islice(search.same_training(), _MAX_SUGGESTIONS)) or list(search.other_training())


class _Search:
    def __init__(self, estimator: MemoryEstimator, recipe: Recipe, target: Target, found: Estimate) -> None:
        self._estimator, self._recipe, self._target = estimator, recipe, target
        train, parallelism = recipe.train, recipe.cluster.parallelism
        keeps_all = not (train.activation_checkpointing or found.trace_error)
        self._row_activations = keeps_all * found.parts.get("activations", 0) // found.micro_batch_size
        self._micro_batch = ["train.micro_batch_size=auto"] * (train.micro_batch_size not in ("auto", 1))
        modes = list(_MIN_KEPT)
        leaner = modes[modes.index(train.activation_checkpointing) + 1 :]
        self._checkpointing = [
            [],
            *([f"train.activation_checkpointing={str(one).lower()}"] for one in leaner),
        ]
        self._fsdp = ["cluster.parallelism=fsdp"] * (parallelism != "fsdp")
        self._layouts: list[Overrides] = [[]]
        if parallelism == "ddp" and 1 < target.hybrid_shards < target.workers:
            self._layouts.append(["cluster.parallelism=hybrid"])
        if target.workers > target.shards(recipe):
            self._layouts.append(self._fsdp)

    def same_training(self) -> Iterator[Overrides]:
        """Yields each layout with the least activation checkpointing that fits."""
        found = False
        for layout in self._layouts:
            candidates = (self._micro_batch + layout + mode for mode in self._checkpointing)
            if fitting := next((one for one in candidates if one and self._fits(one)), None):
                yield fitting
                found = True
        if not found and self._target.workers > 1 and (choice := self._automatic()):
            yield self._micro_batch + choice.overrides

    def _automatic(self) -> Choice | None:
        """What `auto` would pick, if that fits. It also tries dividing the layers and the rows."""
        recipe = load_recipe(self._recipe.model_dump(exclude_unset=True), self._micro_batch)
        found = choose(self._estimator, recipe, self._target, max_micro_batch=1)
        return found.choice if found.fits else None

    def other_training(self) -> Iterator[Overrides]:
        """Yields bfloat16 if that is enough, and otherwise LoRA, more workers and shorter rows."""
        recipe, target = self._recipe, self._target
        leanest = self._micro_batch + self._layouts[-1] + self._checkpointing[-1]
        if recipe.train.precision == "float32" and target.card and target.card.bfloat16:
            leanest.append("train.precision=bfloat16")
            if self._fits(leanest):
                yield leanest
                return
        if recipe.model.pretrained and not recipe.model.lora and self._fits([*leanest, "model.lora=true"]):
            yield [*leanest, "model.lora=true"]
        elif recipe.model.pretrained and not recipe.model.quantization and find_spec("bitsandbytes"):
            quantized = [*leanest, *["model.lora=true"] * (not recipe.model.lora), "model.quantization=nf4"]
            if self._fits(quantized):
                yield quantized
        workers, sharded = 2 * target.workers, list(dict.fromkeys(leanest + self._fsdp))
        while target.card and workers <= _MAX_WORKERS:
            overrides = [*sharded, f"cluster.workers={workers}"]
            found = self._estimate(overrides, replace(target, workers=workers))
            if found and found.fits:
                yield overrides
            if found and (found.fits or found.peak_bytes - found.model_state_bytes > found.available_bytes):
                break
            workers *= 2
        length = recipe.data.sequence_length // 2
        while length >= _MIN_SEQUENCE_LENGTH:
            found = self._estimate(overrides := [*leanest, f"data.sequence_length={length}"], target)
            if found and found.fits:
                yield overrides
            if not found or found.fits:
                break
            length //= 2 if found.peak_bytes < 4 * found.available_bytes else 4

    def _fits(self, overrides: Overrides) -> bool:
        found = self._estimate(overrides, self._target)
        return bool(found and found.fits)

    def _estimate(self, overrides: Overrides, target: Target) -> Estimate | None:
        """Returns None, without a trace, if a lower bound is too large already or the settings conflict."""
        try:
            recipe = load_recipe(self._recipe.model_dump(exclude_unset=True), overrides)
            activations = _MIN_KEPT[recipe.train.activation_checkpointing] * self._row_activations
            state = sum(self._estimator.model_state(recipe, target).values())
            if activations + state > target.available_bytes(recipe, 0):
                return None
            return self._estimator.estimate(recipe, target, max_micro_batch=1)
        except UserError:
            return None
