"""A recipe's peak memory on a worker, and the largest micro-batch that fits."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from rayapp.errors import UserError, brief
from rayapp.models import build
from rayapp.models.config import load_reward_config
from rayapp.models.counting import attention_widths, count_parameters, flops_per_token, outline_of
from rayapp.objectives.grpo import CACHED_PER_TRAINED_TOKEN
from rayapp.recipe import Model, Recipe
from rayapp.training.hardware import compute_dtype
from rayapp.training.planning.estimate import LASTING_PARTS, Estimate
from rayapp.training.planning.rough import RoughSize, micro_batch_sizes, surely_fits
from rayapp.training.planning.target import Target
from rayapp.training.planning.trace import Parts, traced
from rayapp.training.planning.tracker import TooManyOperations


class Sizing:
    """Of one model, with settings that may be changed for `estimate`."""

    def __init__(self, config: Any) -> None:
        self._config, self._outlines, self._loops_over_tokens = config, dict[bool, Any](), False
        self._rough = RoughSize.of(config.to_dict(), config.get_text_config().vocab_size)

    def estimate(self, recipe: Recipe, target: Target, max_micro_batch: int | None = None) -> Estimate:
        outline, dtype = self._outline_for(recipe), _dtype(recipe, target)
        checkpoint = _checkpoint_bytes(outline, recipe)
        available = target.available_bytes(recipe, checkpoint)
        sizes, untraceable = micro_batch_sizes(recipe, target, self._rough, max_micro_batch), None
        if surely_fits(recipe, target, self._rough, sizes[-1]):  # A worker then takes it without a trace.
            sizes = sizes[-1:]
        try:
            rows, parts = self._trace(recipe, target, sizes, available)
        except UserError:
            raise
        except Exception as error:  # Shapes that depend on values, and each family's own way to fail on that.
            untraceable = f"{type(error).__name__}: {brief(error):.100}"
            rows, parts = _largest(sizes, available, functools.partial(self._guess, recipe, target))
        return Estimate(
            *count_parameters(outline),
            checkpoint_bytes=checkpoint,
            flops_per_token=flops_per_token(outline, recipe.data.sequence_length),
            precision=str(dtype).removeprefix("torch."),
            micro_batch_size=rows,
            parts=parts,
            available_bytes=available,
            untraceable=untraceable,
        )

    def lasting_parts(self, recipe: Recipe, target: Target) -> Parts:
        """What a worker holds at the least, which takes no trace."""
        outline = self._outline_for(recipe)
        parameters, trained = count_parameters(outline)
        frozen = _dtype(recipe, target).itemsize * (parameters - trained)
        reference = 4 * parameters * (recipe.train.has_reference and not recipe.model.lora)
        sizes = (
            frozen + reference + 4 * trained,
            4 * trained,
            _checkpoint_bytes(outline, recipe) - 4 * trained,
        )
        return {part: size // target.shards(recipe) for part, size in zip(LASTING_PARTS, sizes, strict=True)}

    def _trace(self, recipe: Recipe, target: Target, sizes: list[int], available: int) -> tuple[int, Parts]:
        def peak(rows: int) -> Parts:
            return self._with_sampling(step.peak(rows, self._loops_over_tokens), recipe, target, rows)

        try:
            with traced(recipe, self._config, target, _dtype(recipe, target)) as step:
                return _largest(sizes, available, peak)
        except TooManyOperations:
            if self._loops_over_tokens:
                raise
        self._loops_over_tokens = True
        return self._trace(recipe, target, sizes, available)

    def _outline_for(self, recipe: Recipe) -> Any:
        adapted = bool(recipe.model.lora)
        if adapted not in self._outlines:
            self._outlines[adapted] = outline_of(self._config, recipe.model)
        return self._outlines[adapted]

    def _guess(self, recipe: Recipe, target: Target, rows: int) -> Parts:
        rough = self._rough
        if rough and recipe.train.activation_checkpointing is True:
            rough = rough.recomputed()
        activations = rough.bytes_at_most(recipe, rows) - rough.bytes_at_most(recipe, 0) if rough else 0
        return self.lasting_parts(recipe, target) | {"activations": activations}

    def _with_sampling(self, parts: Parts, recipe: Recipe, target: Target, rows: int) -> Parts:
        """GRPO samples before its passes, with shapes that depend on the tokens. That is counted, not traced."""
        if not recipe.train.spec.samples:
            return parts
        text, dtype = self._config.get_text_config(), _dtype(recipe, target)
        length, width = recipe.data.sequence_length, round(attention_widths(self._config)[1])
        completions = min(
            target.rows(recipe), max(recipe.train.grpo.group_size, CACHED_PER_TRAINED_TOKEN * rows)
        )
        sampling = {part: parts.get(part, 0) for part in ("weights", "optimizer state")}
        # Under autocast, float32 weights give float32 keys and values, and are kept rounded as well.
        widened = dtype == torch.float32 or not (recipe.model.lora or target.shards(recipe) > 1)
        sampling["KV cache"] = (
            2 * text.num_hidden_layers * width * (4 if widened else 2) * completions * length
        )
        sampling["temporary"] = 12 * completions * text.vocab_size
        if widened and dtype != torch.float32:
            sampling["temporary"] += 2 * count_parameters(self._outline_for(recipe))[0]
        peak = max(parts, sampling, key=lambda one: sum(one.values()))
        return peak | {"reward models": judges} if (judges := _reward_model_bytes(recipe)) else peak


def _largest(sizes: list[int], available: int, peak: Callable[[int], Parts]) -> tuple[int, Parts]:
    """Or the smallest, if none fits."""
    parts = functools.cache(peak)

    def too_large(rows: int) -> bool:
        return sum(parts(rows).values()) > available

    if too_large(sizes[0]):
        return sizes[0], parts(sizes[0])
    rows = (
        sizes[bisect.bisect(sizes, False, 1, len(sizes) - 1, key=too_large) - 1]
        if too_large(sizes[-1])
        else sizes[-1]
    )
    return rows, parts(rows)


def _dtype(recipe: Recipe, target: Target) -> torch.dtype:
    if target.card and recipe.train.precision == "auto":
        return torch.bfloat16 if target.card.bfloat16 else torch.float32
    return compute_dtype(recipe.train.precision, torch.device("cpu"))


def _checkpoint_bytes(outline: Any, recipe: Recipe) -> int:
    """Weights and two moments, or one for Muon."""
    matrices = build.hidden_matrices(outline) if recipe.train.optimizer == "muon" else []
    return 12 * count_parameters(outline)[1] - 4 * sum(one.numel() for one in matrices if one.requires_grad)


def _reward_model_bytes(recipe: Recipe) -> int:
    trust = recipe.model.trust_remote_code
    with _disable_current_modes():  # Or the trace would count them as its own.
        outlines = [
            outline_of(load_reward_config(name, trust), Model(pretrained=name, trust_remote_code=trust))
            for name in recipe.train.reward_models
        ]
    return 4 * sum(count_parameters(outline)[0] for outline in outlines)
