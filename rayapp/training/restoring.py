"""Loading a checkpoint over frozen base weights, which it leaves out and must find unchanged."""

import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models import build, initialization
from rayapp.models.config import config_for_tokenizer
from rayapp.objectives.base import Objective
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint
from rayapp.training import checkpoints

FROZEN_SUM = "frozen_sum"


def frozen_sum(frozen: Iterable[Tensor]) -> Tensor:
    """A checksum of the frozen weights, which is saved in their place."""
    parts = (some for weight in frozen for some in weight.flatten().split(1 << 20))
    return torch.stack([some.bfloat16().sum(dtype=torch.float64) for some in parts]).sum()


def load_over_base(
    checkpoint: Checkpoint, state: dict[str, Tensor], optional: Container[str] = (), remedy: str = ""
) -> checkpoints.Position:
    found = float(state.get(FROZEN_SUM, 0))
    position = checkpoints.load(checkpoint.uri, state, optional)
    if not math.isclose(found, float(state.get(FROZEN_SUM, 0)), rel_tol=1e-10, abs_tol=1e-6):
        raise UserError(
            f"The starting model no longer has the weights that {checkpoint.uri} was trained from. "
            f"Restore model.pretrained{remedy}."
        )
    return position


def model_at(checkpoint: Checkpoint, recipe: Recipe, tokenizer: StoredTokenizer) -> Any:
    """Load a checkpoint's whole model on the CPU, in float32."""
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
    load_over_base(checkpoint, Objective(model).saved_weights() | kept)
    return model
