"""Finds a recipe's peak memory on a worker, and the largest micro-batch that fits."""

import bisect
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from rayapp.errors import UserError, brief
from rayapp.models import build
from rayapp.models.config import load_reward_config, load_teacher_config, teacher_of
from rayapp.models.counting import attention_widths, count_parameters, flops_per_token
from rayapp.models.kernels import without_hub_kernels
from rayapp.objectives.grpo import CACHED_PER_TRAINED_TOKEN
from rayapp.recipe import Recipe
from rayapp.training.hardware import compute_dtype
from rayapp.training.parallel_plan import ParallelPlan
from rayapp.training.planning.estimate import MODEL_STATE_PARTS, TEACHER, BytesByPart, Estimate
from rayapp.training.planning.target import Target
from rayapp.training.planning.trace import TracedStep, traced
from rayapp.training.planning.tracker import TooManyOperations
from rayapp.training.planning.upper_bound import ModelShape, bound_fits, micro_batch_sizes
from rayapp.training.planning.weights import Weight, describe_weights


class MemoryEstimator:
    """Estimates one model's memory. It can be reused for several recipes."""

    def __init__(self, config: Any) -> None:
        self._config, self._meta_models, self._loops_over_tokens = config, dict[bool, Any](), False
        self._flops = functools.cache(flops_per_token)
        self._weights: dict[Any, list[Weight]] = {}
        self._teachers: dict[str, Any] = {}
        self._plans: dict[Any, ParallelPlan] = {}
        self._shape = ModelShape.of(config.to_dict(), config.get_text_config().vocab_size)

    def estimate(self, recipe: Recipe, target: Target, max_micro_batch: int | None = None) -> Estimate:
        model, dtype = self.meta_model(recipe), dtype_on(target, recipe)
        checkpoint = _checkpoint_bytes(model, recipe)
        available = target.available_bytes(recipe, checkpoint)
        sizes, trace_error = micro_batch_sizes(recipe, target, self._shape, max_micro_batch), None
        if bound_fits(recipe, target, self._shape, sizes[-1]):  # A worker then takes it without a trace.
            sizes = sizes[-1:]
        try:
            rows, parts = self._trace(recipe, target, sizes, available)
        except UserError:
            raise
        except Exception as error:  # Shapes that depend on values fail differently in each model family.
            trace_error = f"{type(error).__name__}: {brief(error):.100}"
            bound = functools.partial(self._upper_bound, recipe, target)
            rows, parts = _largest_fitting(sizes, available, bound)
        teacher = self._meta_teacher(recipe)
        return Estimate(
            *count_parameters(model),
            checkpoint_bytes=checkpoint,
            flops_per_token=self.flops_per_token(recipe),
            precision="float8" if recipe.train.precision == "float8" else str(dtype).removeprefix("torch."),
            micro_batch_size=rows,
            parts=parts,
            available_bytes=available,
            trace_error=trace_error,
            teacher_flops_per_token=self._flops(teacher, recipe.data.sequence_length) if teacher else 0.0,
        )

    def model_state(self, recipe: Recipe, target: Target) -> BytesByPart:
        """One worker's weights, gradients, optimizer state and any teacher, computed without a trace."""
        layout, optimizer = target.layout(recipe), recipe.train.optimizer
        reference = 4 * (recipe.train.has_reference and not recipe.model.lora)
        kept = not (recipe.cluster.offload and target.card)
        sizes = np.zeros(3)
        for one in self.weights(recipe, target):
            moments = {"muon": 8 - 4 * one.matrix, "adamw": 8, "adamw8bit": 8 - 6 * one.eight_bit}[optimizer]
            each = one.bytes_each + reference, 4 * one.trained, moments * one.trained * kept
            sizes += np.array(each) * one.size / layout.holders(one.kind)
        parts = dict(zip(MODEL_STATE_PARTS, map(int, sizes), strict=True))
        if teacher := self._meta_teacher(recipe):
            whole = count_parameters(teacher)[0] * dtype_on(target, recipe).itemsize
            parts[TEACHER] = whole // layout.holders("whole")
        return parts

    def weights(self, recipe: Recipe, target: Target) -> list[Weight]:
        layout, dtype = target.layout(recipe), dtype_on(target, recipe)
        key = layout.tensor > 1, layout.expert > 1, bool(recipe.model.lora), recipe.model.quantization, dtype
        if key not in self._weights:
            self._weights[key] = describe_weights(
                self.meta_model(recipe), self.plan(recipe), layout, recipe, dtype
            )
        return self._weights[key]

    def flops_per_token(self, recipe: Recipe) -> float:
        return self._flops(self.meta_model(recipe), recipe.data.sequence_length)

    def plan(self, recipe: Recipe) -> ParallelPlan:
        key = recipe.model.quantization, recipe.data.sequence_length
        if key not in self._plans:
            self._plans[key] = ParallelPlan(build.create(self._config, recipe.model, "meta"), recipe)
        return self._plans[key]

    def traced(self, recipe: Recipe, target: Target) -> AbstractContextManager[TracedStep]:
        """Refuses a layout that the model cannot take."""
        plan = self.plan(recipe).checked(layout) if (layout := target.layout(recipe)).divides_model else None
        teacher = self._meta_teacher(recipe)
        return traced(
            recipe, self._config, target, dtype_on(target, recipe), plan, teacher and teacher.config
        )

    def _trace(
        self, recipe: Recipe, target: Target, sizes: list[int], available: int
    ) -> tuple[int, BytesByPart]:
        # Built before the trace, which would count them as its own.
        rewards = _reward_models(recipe) if recipe.train.spec.samples else {}

        def peak(rows: int) -> BytesByPart:
            parts = step.peak(rows, self._loops_over_tokens)
            return self._with_sampling(parts, recipe, target, rows) | rewards

        try:
            with self.traced(recipe, target) as step:
                return _largest_fitting(sizes, available, peak)
        except TooManyOperations:
            if self._loops_over_tokens:
                raise
        self._loops_over_tokens = True
        return self._trace(recipe, target, sizes, available)

    def meta_model(self, recipe: Recipe) -> Any:
        """The model as it will be trained, on the meta device."""
        adapted = bool(recipe.model.lora)
        if adapted not in self._meta_models:
            model = build.create(self._config, recipe.model, "meta")
            build.freeze_towers(model)
            if recipe.model.lora:
                from rayapp.models.lora import add_lora

                add_lora(model, recipe.model.lora, seed=0)
            self._meta_models[adapted] = model
        return self._meta_models[adapted]

    def _meta_teacher(self, recipe: Recipe) -> Any:
        """None if the recipe has no teacher."""
        if (name := recipe.train.teacher) and name not in self._teachers:
            config = without_hub_kernels(load_teacher_config(recipe))
            self._teachers[name] = build.create(config, teacher_of(recipe), "meta")
        return self._teachers[name] if name else None

    def _upper_bound(self, recipe: Recipe, target: Target, rows: int) -> BytesByPart:
        shape = self._shape
        if shape and recipe.train.activation_checkpointing is True:
            shape = shape.with_activation_checkpointing()
        activations = shape.max_bytes(recipe, rows) - shape.max_bytes(recipe, 0) if shape else 0
        return self.model_state(recipe, target) | {"activations": activations}

    def _with_sampling(self, parts: BytesByPart, recipe: Recipe, target: Target, rows: int) -> BytesByPart:
        """Adds the sampling of completions. Its shapes depend on the tokens, so it is not traced."""
        if not (recipe.train.spec.samples or recipe.train.distill.on_policy):
            return parts
        text, dtype = self._config.get_text_config(), dtype_on(target, recipe)
        length, width = recipe.data.sequence_length, round(attention_widths(self._config)[1])
        at_once = max(recipe.train.grpo.group_size, CACHED_PER_TRAINED_TOKEN * rows)
        completions = min(target.rows(recipe), at_once)
        sampling = {part: parts.get(part, 0) for part in ("weights", "optimizer state")}
        if recipe.train.teacher:  # A packed row holds several prompts.
            completions, sampling[TEACHER] = CACHED_PER_TRAINED_TOKEN * rows, parts[TEACHER]
        # Under autocast, float32 weights give float32 keys and values, and are kept rounded as well.
        widened = dtype == torch.float32 or not (recipe.model.lora or target.shards(recipe) > 1)
        cached_values = 2 * text.num_hidden_layers * width * completions * length
        sampling["KV cache"] = cached_values * (4 if widened else 2)
        sampling["temporary"] = 12 * completions * text.vocab_size
        if widened and dtype != torch.float32:
            sampling["temporary"] += 2 * count_parameters(self.meta_model(recipe))[0]
        return max(parts, sampling, key=lambda one: sum(one.values()))


def _largest_fitting(
    sizes: list[int], available: int, peak: Callable[[int], BytesByPart]
) -> tuple[int, BytesByPart]:
    """Returns the largest size that fits, or else the smallest, with its memory."""
    parts = functools.cache(peak)

    def too_large(rows: int) -> bool:
        return sum(parts(rows).values()) > available

    if too_large(sizes[0]):
        rows = sizes[0]
    elif too_large(sizes[-1]):
        rows = sizes[bisect.bisect(sizes, False, 1, len(sizes) - 1, key=too_large) - 1]
    else:
        rows = sizes[-1]
    return rows, parts(rows)


def dtype_on(target: Target, recipe: Recipe) -> torch.dtype:
    if target.card and recipe.train.precision == "auto":
        return torch.bfloat16 if target.card.bfloat16 else torch.float32
    return compute_dtype(recipe.train.precision, torch.device("cpu"))


def _checkpoint_bytes(model: Any, recipe: Recipe) -> int:
    """A checkpoint holds the weights and two moments, or one moment for Muon's matrices."""
    matrices = build.hidden_matrices(model) if recipe.train.optimizer == "muon" else []
    return 12 * count_parameters(model)[1] - 4 * sum(one.numel() for one in matrices if one.requires_grad)


def _reward_models(recipe: Recipe) -> BytesByPart:
    trust = recipe.model.trust_remote_code
    configs = (load_reward_config(name, trust) for name in recipe.train.reward_models)
    parameters = sum(count_parameters(build.create(config, recipe.model, "meta"))[0] for config in configs)
    return {"reward models": 4 * parameters} if parameters else {}
