"""Loading checkpoints over frozen base weights, which they leave out and must find unchanged."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models import build, initialization
from rayapp.models.config import config_for_tokenizer
from rayapp.models.state_dict import Weights, named_weights
from rayapp.objectives.base import Objective
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint
from rayapp.training import checkpoints

FROZEN_SUM, TEACHER_SUM = "frozen_sum", "teacher_sum"
_FROZEN_MODELS = {
    FROZEN_SUM: ("starting model", "model.pretrained"),
    TEACHER_SUM: ("teacher", "train.distill.teacher"),
}


def frozen_sum(frozen: Iterable[Tensor]) -> Tensor:
    """A checksum of the frozen weights, which is saved in their place."""
    parts = (some for weight in frozen for some in weight.flatten().split(1 << 20))
    sums = [some.bfloat16().sum(dtype=torch.float64) for some in parts]
    return torch.stack(sums).sum() if sums else torch.zeros((), dtype=torch.float64)


def load_over_base(
    checkpoint: Checkpoint, state: dict[str, Tensor], optional: Container[str] = (), remedy: str = ""
) -> checkpoints.Position:
    found = {name: float(state[name]) for name in _FROZEN_MODELS if name in state}
    position = checkpoints.load(checkpoint.uri, state, optional)
    for name, now in found.items():
        if not math.isclose(now, float(state[name]), rel_tol=1e-10, abs_tol=1e-6):
            model, key = _FROZEN_MODELS[name]
            raise UserError(
                f"The {model} no longer has the weights that step {checkpoint.step:,} was trained from. "
                f"Restore {key}{remedy}."
            )
    return position


def model_at(checkpoint: Checkpoint, recipe: Recipe, tokenizer: StoredTokenizer) -> Any:
    """Load a checkpoint's whole model on the CPU, in float32."""
    model, state = _model_and_state(recipe, tokenizer)
    load_over_base(checkpoint, state)
    return model


@torch.no_grad()
def averaged_model(checkpoints: Sequence[Checkpoint], recipe: Recipe, tokenizer: StoredTokenizer) -> Any:
    """The model whose weights are the checkpoints' mean, with any adapter merged in."""
    means = _mean_weights(checkpoints, recipe, tokenizer)
    plain = recipe.model_copy(update={"model": recipe.model.model_copy(update={"lora": None})})
    model, _ = _model_and_state(plain, tokenizer)
    for names, weight in named_weights(model):
        weight.copy_(means.pop(names[0]))
    return model


def _mean_weights(
    checkpoints: Sequence[Checkpoint], recipe: Recipe, tokenizer: StoredTokenizer
) -> dict[str, Tensor]:
    """Holds one checkpoint beside the running mean, under which a weight that never changed stays exact."""
    model, state = _model_and_state(recipe, tokenizer)
    means: dict[str, Tensor] = {}
    for count, checkpoint in enumerate(sorted(checkpoints), 1):
        load_over_base(checkpoint, state)
        for (name, *_), weight in _merged_weights(model) if recipe.model.lora else named_weights(model):
            if (
                not weight.is_floating_point()
            ):  # Indices and counts have no mean, so they are the last step's.
                means[name] = weight.clone()
            elif count == 1:
                means[name] = weight.to(torch.float32, copy=True)
            elif not weight.equal(means[name]):  # A buffer may hold infinities.
                means[name].lerp_(weight.float(), 1 / count)
    return means


def _merged_weights(model: Any) -> Weights:
    """The mean of the products of LoRA's factors is not the product of their means."""
    from rayapp.models.lora import LoraMerger

    return LoraMerger(model, {}).merged(named_weights(model))


def _model_and_state(recipe: Recipe, tokenizer: StoredTokenizer) -> tuple[Any, dict[str, Tensor]]:
    """A model on the CPU in float32, and those of its tensors that a checkpoint fills."""
    build.silence_transformers()
    lora, config = recipe.model.lora, config_for_tokenizer(recipe, tokenizer)
    model = initialization.initialize_model(
        config, recipe.model, recipe.seed if lora else None, lambda block: None
    )
    kept = {}
    if lora:
        from rayapp.models.lora import add_lora

        add_lora(model, lora, recipe.seed)
        kept[FROZEN_SUM] = frozen_sum(weight for weight in model.parameters() if not weight.requires_grad)
    return model, Objective(model).saved_weights() | kept
