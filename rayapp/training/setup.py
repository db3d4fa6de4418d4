"""From a recipe to a learner on this worker's device."""

import functools
from typing import Any, NamedTuple

import torch

from rayapp.data.batches import BatchReader
from rayapp.data.tokenizer import StoredTokenizer
from rayapp.errors import ModelTooLarge, TooFewWorkers
from rayapp.models import build
from rayapp.models.config import fitted_config
from rayapp.models.footprint import Footprint, flops_per_token, outline_of
from rayapp.objectives.base import Passes
from rayapp.objectives.head import chunk_positions
from rayapp.objectives.passages import OnPassages
from rayapp.recipe import Recipe
from rayapp.training import hardware
from rayapp.training.group import Group
from rayapp.training.learner import Learner
from rayapp.training.objective import make_objective
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated, Sharded


class Setup(NamedTuple):
    learner: Learner
    model: Any
    description: str


def set_up(
    recipe: Recipe,
    tokenizer: StoredTokenizer,
    group: Group,
    workers_on_node: int = 1,
    most_rows: int | None = None,
    resuming: bool = False,
    reader: BatchReader | None = None,
) -> Setup:
    """`most_rows` caps an automatic micro-batch. When `resuming`, the weights are left for the caller to load."""
    train, device = recipe.train, group.device
    build.silence_transformers()
    config = fitted_config(recipe, tokenizer)
    dtype = hardware.compute_dtype(train.precision, device)
    outline = outline_of(config, recipe.model)
    footprint = Footprint.of(
        outline, recipe, dtype == torch.bfloat16, device.type, group.size, group.shards.size
    )
    memory = hardware.memory_bytes(device, workers_on_node, recipe.cluster.gpu_memory_limit)
    if footprint.fixed_bytes > memory:
        sharded = recipe.cluster.parallelism == "fsdp"
        remedy = "Use more workers" if sharded else "Try cluster.parallelism=fsdp"
        raise (ModelTooLarge if group.mesh is None else TooFewWorkers)(
            f"A model of {footprint.parameters:,} parameters needs {footprint.fixed_bytes / 2**30:.1f} GiB on "
            f"each worker, which has {memory / 2**30:.1f} GiB. {remedy}; `rayapp plan` shows what a recipe needs."
        )
    peak = hardware.peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    peak = peak if train.objective == "pretrain" and not recipe.model.lora else None
    peak_speed = peak and group.size * peak / flops_per_token(outline, recipe.data.sequence_length)

    parallel = Replicated(group) if group.mesh is None else Sharded(group)
    objective = make_objective(recipe, config, reader, dtype, parallel, resuming)
    model = objective.model

    vocab_size = config.get_text_config().vocab_size
    chunk = chunk_positions(device.type, vocab_size) if objective.head else None
    if train.objective != "reward":
        footprint = footprint.with_logits(vocab_size, chunk)
    fitting = footprint.micro_batch_rows(recipe, group.size, device.type, memory, most_rows)
    micro_rows = min(group.from_each(fitting))  # Workers make as many passes, also if their devices differ.

    if train.activation_checkpointing:
        build.checkpoint_activations(model)
    ragged = isinstance(objective, OnPassages)
    compiled = train.compile is True or (train.compile == "auto" and device.type == "cuda" and not ragged)
    if compiled:
        shapes = recipe.data.sequence_length, train.batch_size, micro_rows, train.activation_checkpointing
        _forget_other_graphs(config.to_json_string(), dtype, recipe.data.resets, train.objective, *shapes)
        # Alike blocks share one compiled graph, so the wait does not grow with depth.
        for block in build.blocks(model):
            block.compile(dynamic=ragged)
        if objective.head:
            objective.head.compile()
        if isinstance(objective, OnPassages):
            objective.segmented = False  # Each pass's lengths would be another graph.
    optimizer = Optimizer(objective, build.hidden_matrices(model), train, dtype, group)
    passes = Passes(group, train.batch_size, micro_rows, micro_rows * footprint.tokens_per_row)
    learner = Learner(objective, parallel, optimizer, passes, recipe.seed, peak_speed)
    adapted = f" ({footprint.trained / 1e6:,.2f}M trained)" if recipe.model.lora else ""
    description = (
        f"{footprint.parameters / 1e6:,.2f}M parameters{adapted}, {group.size} {'GPU' if device.type == 'cuda' else 'CPU'} "
        f"worker{'s' * (group.size > 1)}, {str(dtype).removeprefix('torch.')}, "
        + (f"{passes.tokens:,} tokens a pass" if ragged else f"{micro_rows} rows a pass")
        + ("" if group.mesh is None else f", sharded over {group.shards.size}")
        + ("" if objective.head or train.objective == "reward" else ", with the model's own logits")
        + (", unpacked" if isinstance(objective, OnPassages) and not objective.packs else "")
    )
    return Setup(learner, model, description)


@functools.lru_cache(maxsize=1)
def _forget_other_graphs(*_: object) -> None:
    """A process may train many trials, and torch stops compiling a function after eight variants."""
    torch.compiler.reset()
