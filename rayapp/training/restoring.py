"""A checkpoint's weights without the workers that wrote them, and the check that it has found its base."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models import build, weights
from rayapp.models.config import fitted_config
from rayapp.objectives.base import Objective
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint
from rayapp.training import checkpoints

FROZEN_SUM = "frozen_sum"


def frozen_sum(frozen: Iterable[Tensor]) -> Tensor:
    """Checkpoints leave these weights out, so this shows whether a reader has found the same ones."""
    parts = (some for weight in frozen for some in weight.flatten().split(1 << 20))
    return torch.stack([some.bfloat16().sum(dtype=torch.float64) for some in parts]).sum()


def require_same_base(found: float, saved: float, checkpoint: Checkpoint, remedy: str = "") -> None:
    if not math.isclose(found, saved, rel_tol=1e-10, abs_tol=1e-6):
        raise UserError(
            f"The starting model no longer has the weights that {checkpoint.uri} was trained from. "
            f"Restore model.pretrained{remedy}."
        )


def model_at(checkpoint: Checkpoint, recipe: Recipe, tokenizer: StoredTokenizer) -> Any:
    """Whole, on the CPU, in float32."""
    build.silence_transformers()
    lora, config = recipe.model.lora, fitted_config(recipe, tokenizer)
    model = weights.first_weights(config, recipe.model, recipe.seed if lora else None, lambda block: None)
    kept = {}
    if lora:
        from rayapp.models.lora import adapt

        adapt(model, lora, recipe.seed)
        kept[FROZEN_SUM] = frozen_sum(weight for weight in model.parameters() if not weight.requires_grad)
    found = float(kept.get(FROZEN_SUM, 0))
    checkpoints.load(checkpoint.uri, Objective(model).saved_weights() | kept)
    require_same_base(found, float(kept.get(FROZEN_SUM, 0)), checkpoint)
    return model
