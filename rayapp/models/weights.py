"""A model's first weights, random or pretrained. Blocks are handed on one by one, so that they can be sharded."""

import copy
import math
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from rayapp.models.build import all_blocks, create
from rayapp.models.config import NO_POSITIONS, from_pretrained, is_reward_model
from rayapp.models.export import without_adapter
from rayapp.models.pretrained import Note, TakeBlock, load_pretrained, special_ids
from rayapp.models.towers import freeze_towers
from rayapp.models.transplanting import Donor, grow_vocabulary
from rayapp.recipe import Model


def first_weights(
    config: Any,
    settings: Model,
    seed: int | None,
    take_block: TakeBlock,
    dtype: torch.dtype = torch.float32,
    note: Note = lambda _: None,
) -> Any:
    """With no seed, a checkpoint is about to be loaded, and nothing need be drawn or downloaded.

    Drawn on the CPU, so that a seed gives the same weights on any device and any number of workers.
    """
    model = _first_weights(config, settings, seed, take_block, dtype, note)
    freeze_towers(model)
    model.original_config = copy.deepcopy(model.config)  # Training changes its attention and dropout.
    if getattr(config, NO_POSITIONS, False):  # A table of zeros is none, and transformers loads it.
        model.base_model.wpe.weight.requires_grad_(False).zero_()
    return model


def _first_weights(
    config: Any, settings: Model, seed: int | None, take_block: TakeBlock, dtype: torch.dtype, note: Note
) -> Any:
    # Whether weights are really tied shows only in their files: transformers unties those that differ.
    if settings.pretrained and (seed is not None or getattr(config, "tie_word_embeddings", False)):
        stored, trust = from_pretrained(settings), settings.trust_remote_code  # With its own vocabulary.
        model = load_pretrained(
            without_adapter(settings.pretrained, trust, note),
            trust,
            take_block,
            config if is_reward_model(config) else stored,
            dtype,
            new_head=not (is_reward_model(stored) and stored.num_labels == 1),
            note=note,
            complete=seed is not None,
        )
        grow_vocabulary(model, config.get_text_config().vocab_size)
        return model
    donor = None
    if settings.initial_weights and seed is not None:
        giver = load_pretrained(settings.initial_weights, settings.trust_remote_code, note=note)
        donor = Donor(giver, settings.initial_weights)
    torch.manual_seed(seed or 0)
    # Vectors and buffers are made as usual, since some get their values only in a constructor.
    with register_module_parameter_registration_hook(_outline_matrix):
        model = create(config, settings, "cpu")
    _fill_matrices(model, seed is not None, take_block, donor)
    if settings.pretrained and model.can_generate():
        model.generation_config = special_ids(settings.pretrained, config)
    return model


def _outline_matrix(module: Any, name: str, weight: Any) -> Any:
    if weight is None or weight.ndim < 2 or weight.is_meta:
        return None
    return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)


@torch.no_grad()
def _fill_matrices(model: Any, draw: bool, take_block: TakeBlock, donor: Donor | None) -> None:
    """As transformers would, module by module."""
    outermost = set(all_blocks(model))
    embeddings = model.get_input_embeddings()
    # FSDP cannot shard a weight with two blocks, so those that share one, as in Zamba, stay with the root.
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    shared = {model.get_submodule(name.rpartition(".")[0]) for name in tied}

    def visit(module: Any, owner: Any) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        for child in module.children():
            visit(child, owner)
        for weight in module.parameters(recurse=False):
            if weight.is_meta:
                blank = torch.full(weight.shape, math.nan if draw else 0.0, dtype=weight.dtype)
                torch.utils.swap_tensors(weight, torch.nn.Parameter(blank, weight.requires_grad))
        if draw:
            owner._init_weights(module)
        if module is embeddings:  # So that a tied head does not draw it again.
            embeddings.weight._is_hf_initialized = True
        if module in outermost or module is model:
            for weight in module.parameters():  # A few architectures leave some to the constructor.
                if draw and type(weight) is torch.nn.Parameter and weight.is_cpu and weight.sum().isnan():
                    weight.normal_(0, getattr(model.config, "initializer_range", 0.02))
            if donor:
                donor.give(model, module)
        if module in outermost and shared.isdisjoint(module.modules()):
            take_block(module)

    visit(model, model)
