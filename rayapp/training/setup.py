"""From a recipe to a learner on this worker's device."""

from typing import Any, NamedTuple

import torch

from rayapp.data.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import fitted_config
from rayapp.models.footprint import Footprint
from rayapp.objectives.head import CHUNK_POSITIONS
from rayapp.objectives.next_token import NextToken
from rayapp.recipe import Recipe
from rayapp.training.group import Group
from rayapp.training.hardware import compute_dtype, keep_freed_memory, memory_bytes
from rayapp.training.learner import Learner
from rayapp.training.optimizer import Optimizer


class Setup(NamedTuple):
    learner: Learner
    model: Any
    description: str


def set_up(recipe: Recipe, tokenizer: StoredTokenizer, group: Group, workers_on_node: int = 1) -> Setup:
    train, device = recipe.train, group.device
    build.silence_transformers()
    if device.type == "cpu":
        keep_freed_memory()
    config = fitted_config(recipe, tokenizer)
    dtype = compute_dtype(train.precision, device)
    footprint = Footprint.of(build.create(config, recipe.model, "meta"), recipe, dtype == torch.bfloat16)
    memory = memory_bytes(device, workers_on_node)
    if footprint.fixed_bytes > memory:
        raise UserError(
            f"A model of {footprint.parameters:,} parameters needs {footprint.fixed_bytes / 2**30:.1f} GiB to "
            f"train, and each worker has {memory / 2**30:.1f} GiB. `rayapp plan` shows what a recipe needs."
        )

    model = build.build(config, recipe.model, recipe.seed).to(device)
    objective = NextToken(model, dtype, recipe.data.isolate_documents)
    chunk = CHUNK_POSITIONS[device.type] if objective.head else None
    footprint = footprint.with_logits(config.get_text_config().vocab_size, chunk)
    # Workers must make the same number of passes, also if their devices differ.
    micro_rows = group.from_first(footprint.micro_batch_rows(recipe, group.size, device.type, memory))

    if train.activation_checkpointing:
        build.checkpoint_activations(model)
    if train.compile is True or (train.compile == "auto" and device.type == "cuda"):
        # Alike blocks share one compiled graph, so the wait does not grow with depth.
        for block in build.blocks(model):
            block.compile()
        if objective.head:
            objective.head.compile()
    optimizer = Optimizer(objective, build.hidden_matrices(model), train, dtype, group)
    learner = Learner(objective, optimizer, group, train.batch_size, micro_rows, recipe.seed)
    description = (
        f"{footprint.parameters / 1e6:,.2f}M parameters, {group.size} {'GPU' if device.type == 'cuda' else 'CPU'} "
        f"worker{'s' * (group.size > 1)}, {str(dtype).removeprefix('torch.')}, {micro_rows} rows a pass"
        + ("" if objective.head else ", with the model's own logits")
    )
    return Setup(learner, model, description)
