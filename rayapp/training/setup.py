"""Building the model, objective and optimizer of a recipe on this worker's device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rayapp.data.order.batches import BatchReader
from rayapp.models import build
from rayapp.models.counting import count_parameters, flops_per_token
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import Recipe
from rayapp.training import hardware
from rayapp.training.compiling import BlockRunner
from rayapp.training.divided import parallel_for
from rayapp.training.group import WorkerGroup
from rayapp.training.objective import make_objective
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel_plan import plan_for
from rayapp.training.trainer import Trainer


class Setup(NamedTuple):
    trainer: Trainer
    model: Any
    description: str


def set_up(
    recipe: Recipe,
    config: Any,
    reader: BatchReader | None,
    group: WorkerGroup,
    micro_batch_size: int,
    resume_from: str | None,
    note: Callable[[str], None],
) -> Setup:
    """Loads only the weights of the checkpoint `resume_from`. Pretraining needs no reader."""
    train, device = recipe.train, group.device
    dtype, ragged = hardware.compute_dtype(train.precision, device), train.spec.takes_examples
    hardware.choose_kernels(dtype, steady_shapes=not (ragged or recipe.data.resets.attention))
    parallel = parallel_for(group, dtype, plan_for(recipe, config, group.layout))
    objective = make_objective(recipe, config, reader, dtype, parallel, resume_from, note)
    model = objective.model

    runner = BlockRunner(train.activation_checkpointing, note)
    if train.compiles_on(device.type):
        shapes = (
            recipe.data.sequence_length,
            train.max_batch_size,
            micro_batch_size,
            train.activation_checkpointing,
            train.precision,
            recipe.model.quantization,
            group.layout,
        )
        _reset_compiler_if_changed(
            config.to_json_string(), dtype, recipe.data.resets, train.objective, *shapes
        )
        runner.compile(objective.head, dynamic=ragged)
    runner.take(model)

    card = hardware.card_of(device)
    peak = card.peak_flops if card and not ragged and not recipe.model.lora else None
    peak_speed = peak and group.size * peak / flops_per_token(model, recipe.data.sequence_length)
    optimizer = Optimizer(
        objective, build.hidden_matrices(model), train, dtype, group, recipe.cluster.offload
    )
    micro_batching = MicroBatching(
        group.data, train.max_batch_size, micro_batch_size, micro_batch_size * recipe.tokens_per_row
    )
    trainer = Trainer(objective, parallel, optimizer, micro_batching, recipe.seed, peak_speed)
    return Setup(trainer, model, _describe(recipe, objective, group, micro_batching, dtype))


def _describe(
    recipe: Recipe,
    objective: LanguageObjective,
    group: WorkerGroup,
    micro_batching: MicroBatching,
    dtype: torch.dtype,
) -> str:
    parameters, trained = count_parameters(objective.model)
    ragged, balancer = isinstance(objective, SequenceObjective), objective.balancer
    parts = [
        f"{parameters / 1e6:,.2f}M parameters"
        + f" ({trained / 1e6:,.2f}M trained)" * bool(recipe.model.lora),
        f"{group.size} {'CPU' if group.device.type == 'cpu' else 'GPU'} worker{'s' * (group.size > 1)}",
        str(dtype).removeprefix("torch."),
        recipe.train.precision == "float8"
        and "products in float8" + " (emulated)" * (group.device.type == "cpu"),
        recipe.model.quantization and f"base in {recipe.model.quantization}",
        "micro-batches of "
        + (f"{micro_batching.tokens:,} tokens" if ragged else f"{micro_batching.rows} rows"),
        *group.layout.describe(),
        recipe.cluster.offload and group.device.type != "cpu" and "optimizer state in host memory",
        not (objective.head or recipe.train.spec.reward_head) and "with the model's own logits",
        isinstance(objective, SequenceObjective) and not objective.packs and "unpacked",
        objective.varlen and "variable-length attention",
        balancer and _BALANCING[balancer.method],
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


_BALANCING = {
    "loss": "experts balanced by an auxiliary loss",
    "bias": "experts balanced by a routing bias",
    "none": "experts not balanced",
}


@functools.lru_cache(maxsize=1)
def _reset_compiler_if_changed(*_: object) -> None:
    """A process may train many trials, and torch stops compiling a function after so many variants."""
    torch.compiler.reset()
