"""Builds a recipe's objective, with its model and any reference model or teacher on this worker's device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rayapp.data.order.batches import BatchReader
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.models import build, experts, initialization
from rayapp.models.config import load_teacher_config, teacher_of
from rayapp.models.export import dry_run_export
from rayapp.models.metadata import stored_config
from rayapp.models.positions import sparse_attention_top_k
from rayapp.models.pretrained import Note
from rayapp.models.quantized_base import quantizable_layers, quantize_layer, quantized_weights
from rayapp.models.state_dict import is_sharded, local
from rayapp.objectives import model_checks, segments
from rayapp.objectives.balancing import EXPERT_LOAD, make_balancer
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.loss_functions import create_objective
from rayapp.objectives.reference import Scorer
from rayapp.objectives.sequences import SequenceObjective
from rayapp.objectives.source_losses import SourceLosses
from rayapp.objectives.teacher import Teacher
from rayapp.recipe import Recipe
from rayapp.recipe.model import OWN_ATTENTIONS, TORCH_ATTENTIONS
from rayapp.training import checkpoints
from rayapp.training.float8 import require_float8, use_float8
from rayapp.training.group import WorkerGroup
from rayapp.training.parallel import Replicated
from rayapp.training.restoring import FROZEN_SUM, TEACHER_SUM, frozen_sum

# Flash attention has no kernel for float32.
_FLOAT32_ATTENTIONS = (*OWN_ATTENTIONS, *TORCH_ATTENTIONS)

MakeModel = Callable[[bool, torch.dtype], Any]
"""Makes a model, given whether it is the reference and the dtype of its weights."""


def make_objective(
    recipe: Recipe,
    config: Any,
    reader: BatchReader | None,
    dtype: torch.dtype,
    parallel: Replicated,
    resume_from: str | None,
    note: Note,
) -> LanguageObjective:
    """Also loads the trained weights of the checkpoint `resume_from`, if there is one."""
    lora, attention, group = recipe.model.lora, recipe.model.attention, parallel.group
    if attention == "flex_attention" and group.device.type == "cpu":
        raise UserError("model.attention: torch cannot train with flex_attention on a CPU.")
    if recipe.train.precision == "float8":
        require_float8(group.device)
    unquantized: list[torch.Tensor] = []

    def make_model(is_reference: bool, stored: torch.dtype) -> Any:
        seed = None if resume_from and not (lora or is_reference) else recipe.seed
        tell = (lambda _: None) if is_reference else note
        if not recipe.model.quantization:
            return initialization.initialize_model(
                config, recipe.model, seed, parallel.take_block, stored, tell
            )
        model = initialization.initialize_model(config, recipe.model, seed, lambda _: None, stored, tell)
        unquantized.append(quantize_base(model, recipe.model.quantization, parallel, stored))
        if build.expert_stacks(model):
            note("The experts are not quantized: model.quantization takes the linear layers.")
        return model

    objective, frozen = assemble(recipe, make_model, dtype)
    teacher = _load_teacher(recipe, dtype, parallel, note) if recipe.train.teacher else None
    everyone = [one for one in (objective, frozen, teacher) if one]
    group.barrier("made")
    parallel.take(objective)
    for one in everyone[1:]:
        parallel.take_frozen(one)
    if reader:
        _check_before_training(reader, [one.model for one in everyone], recipe, note)
    if resume_from:  # Before the checks, all of which blank weights would pass.
        checkpoints.load(resume_from, objective.saved_weights())
        group.barrier("restored")
    needs_autocast = parallel.gathers_halved or attention not in _FLOAT32_ATTENTIONS
    for one in filter(None, (objective, frozen)):
        one.split = group.split
        one.check_model(recipe.data.resets, attention in OWN_ATTENTIONS, needs_autocast)
    if teacher:
        _check_teacher(teacher, recipe, needs_autocast)
        objective.use_teacher(teacher)
        objective.extra_state[TEACHER_SUM] = _frozen_sum(teacher, group)
    if objective.segmented and wants_varlen(recipe, dtype) and segments.has_varlen_kernel(group.device):
        agrees = segments.varlen_kernel_agrees(group.device)
        for one in everyone:
            one.varlen = agrees and one.segmented
        if not agrees:
            note("Warning: torch's variable-length attention fails here, so segments are taken one by one.")
    add_balancer(objective, recipe)
    if recipe.train.precision == "float8":  # After the checks, whose tolerances it would exceed.
        for one in filter(None, (objective, frozen)):
            use_float8(one.model, group.device, group.layout.tensor)
    if reader:
        objective.note = note
        objective.prepare(recipe, reader)
        objective.source_losses = SourceLosses(recipe.data.sources)
    if reader and recipe.train.has_reference:
        objective.use_reference(Scorer(frozen) if frozen else _base_scorer(objective), reader.example_rows)
    if lora or frozen:
        objective.extra_state[FROZEN_SUM] = _frozen_sum(frozen or objective, group) + sum(unquantized)
    return objective


def assemble(
    recipe: Recipe, make_model: MakeModel, dtype: torch.dtype
) -> tuple[LanguageObjective, SequenceObjective | None]:
    """Returns the objective and any frozen reference copy. It reads no tensor's value, so fake tensors work."""
    lora = recipe.model.lora
    model = make_model(False, dtype if lora else torch.float32)
    for bias in experts.routing_biases(model):  # Loading makes every parameter trainable.
        bias.requires_grad_(False)
    if lora:
        from rayapp.models.lora import add_lora

        add_lora(model, lora, recipe.seed)
    if recipe.train.teacher or not recipe.train.spec.predicts_tokens:
        build.remove_dropout(model)
    objective, frozen = create_objective(model, dtype, recipe), None
    if recipe.train.z_loss:
        objective.use_z_loss(recipe.train.z_loss)
    if recipe.train.has_reference and not lora:
        frozen = SequenceObjective(make_model(True, torch.float32).requires_grad_(False), dtype)
    for one in filter(None, (objective, frozen)):
        one.unbatched &= recipe.data.sequence_length > sparse_attention_top_k(model.config)
        if dtype != torch.float32:
            experts.autocast_experts(one.model)
    return objective.train(), frozen


def assemble_teacher(recipe: Recipe, model: Any, dtype: torch.dtype) -> Teacher:
    """Like `assemble`, it works on fake tensors."""
    teacher = Teacher(model.requires_grad_(False), dtype)
    teacher.unbatched &= recipe.data.sequence_length > sparse_attention_top_k(model.config)
    if dtype != torch.float32:
        experts.autocast_experts(model)
    return teacher.eval()


def _load_teacher(recipe: Recipe, dtype: torch.dtype, parallel: Replicated, note: Note) -> Teacher:
    """Its weights are held in the compute type, as a LoRA run's frozen ones are."""
    config, settings = load_teacher_config(recipe), teacher_of(recipe)
    model = initialization.initialize_model(config, settings, recipe.seed, parallel.take_block, dtype, note)
    return assemble_teacher(recipe, model, dtype)


def _check_teacher(teacher: Teacher, recipe: Recipe, needs_autocast: bool) -> None:
    try:
        teacher.check_model(recipe.data.resets, recipe.model.attention in OWN_ATTENTIONS, needs_autocast)
    except UserError as error:  # Also so that its NaNs are not taken for those of the student's checkpoint.
        raise UserError(f"train.distill.teacher: {str(error).removeprefix('model: ')}") from None


def quantize_base(model: Any, kind: str, parallel: Replicated, dtype: torch.dtype) -> torch.Tensor:
    """Quantizes and places one block at a time. Returns the checksum of the weights as they were."""
    layers, sums = set(quantizable_layers(model)), list[torch.Tensor]()
    if not layers:
        raise UserError(
            f"model.quantization: {type(model).__name__} has no linear layers that can be quantized."
        )
    for block in build.all_blocks(model):
        layer: Any
        for layer in filter(layers.__contains__, block.modules()):
            sums.append(frozen_sum([layer.weight.detach()]))
            quantize_layer(layer, kind, parallel.group.device, dtype)
        parallel.take_block(block)
    return torch.stack(sums).sum()


def _check_before_training(reader: BatchReader, models: list[Any], recipe: Recipe, note: Note) -> None:
    """`models` holds the trained model, and then any reference copy or teacher."""
    model, tokenizer, tokens_folder = models[0], reader.tokenizer, reader.tokens_folder
    dry_run_export(model, recipe.model, tokenizer, tokens_folder, recipe.export.dtype)
    stored = stored_config(recipe.model.pretrained) if recipe.model.pretrained else {}
    if recipe.export.dtype == "float32" and "16" in str(stored.get("dtype") or stored.get("torch_dtype")):
        note(
            "The model will be saved in float32, at twice its base's size. export.dtype=auto keeps the base's type."
        )
    for one in models:
        if tokenizer.vocab_size > one.config.get_text_config().vocab_size:
            build.refuse_tokens_beyond(one, reference(tokenizer, tokens_folder).decode)
    if recipe.model.lora:
        from rayapp.models.lora import stacks_without_adapter

        if left := stacks_without_adapter(model):
            note(
                f"The experts' {' and '.join(left)} get no adapter. See model.lora.targets and model.lora.experts."
            )


def wants_varlen(recipe: Recipe, dtype: torch.dtype) -> bool:
    return recipe.model.attention == "auto" and dtype == torch.bfloat16


def add_balancer(objective: LanguageObjective, recipe: Recipe) -> None:
    def run() -> int:
        with objective.autocast():
            return objective.infer(lambda: model_checks.run_on_a_few_tokens(objective.network))

    if balancer := make_balancer(objective.model, run, recipe):
        objective.balancer, objective.extra_state[EXPERT_LOAD] = balancer, balancer.load


def _base_scorer(policy: Any) -> Scorer:
    from rayapp.models.lora import adapter_off

    return Scorer(policy, functools.partial(adapter_off, policy.model))


def _frozen_sum(module: torch.nn.Module, group: WorkerGroup) -> torch.Tensor:
    """Counts each part of a weight on one worker, and leaves out quantized weights."""
    quantized = quantized_weights(module)

    def counts_here(weight: torch.Tensor) -> bool:
        copies = group.holdings[group.kind_of(weight)].replicas if is_sharded(weight) else group
        return copies.rank == 0 and not weight.requires_grad and weight not in quantized

    own = frozen_sum(local(weight) for weight in module.parameters() if counts_here(weight))
    return torch.tensor(group.sum([own.item()])[0], dtype=torch.float64)
