"""A model's initial weights: random, pretrained, or copied from `model.initial_weights`."""

import copy
import math
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import NO_POSITIONS, from_pretrained, is_reward_model
from rayapp.models.export import merged_folder
from rayapp.models.pretrained import Note, TakeBlock, load_pretrained, special_ids
from rayapp.recipe import Model


def initialize_model(
    config: Any,
    settings: Model,
    seed: int | None,
    take_block: TakeBlock,
    dtype: torch.dtype = torch.float32,
    note: Note = lambda _: None,
) -> Any:
    """Returns the model to train. Without a seed, a checkpoint follows, so nothing need be drawn or downloaded.

    Weights are drawn on the CPU, so that a seed gives the same ones on any device and any number of workers.
    """
    trust, fresh = settings.trust_remote_code, seed is not None
    # Whether weights are really tied shows only in their files: transformers unties those that differ.
    if settings.pretrained and (fresh or getattr(config, "tie_word_embeddings", False)):
        stored = from_pretrained(settings)  # It has the vocabulary size of the files.
        model = load_pretrained(
            merged_folder(settings.pretrained, trust, note),
            trust,
            take_block,
            config if is_reward_model(config) else stored,
            dtype,
            new_head=not (is_reward_model(stored) and stored.num_labels == 1),
            note=note,
            strict=fresh,
        )
        build.grow_vocabulary(model, config.get_text_config().vocab_size)
    else:
        source = settings.initial_weights if fresh else None
        copier = _WeightCopier(load_pretrained(source, trust, note=note), source) if source else None
        torch.manual_seed(seed or 0)
        # Vectors and buffers are made as usual, since some get their values only in a constructor.
        with register_module_parameter_registration_hook(matrix_to_meta):
            model = build.create(config, settings, "cpu")
        _initialize_matrices(model, fresh, take_block, copier)
        if settings.pretrained and model.can_generate():
            model.generation_config = special_ids(settings.pretrained, config)
    build.freeze_towers(model)
    model.original_config = copy.deepcopy(model.config)  # Training changes its attention and dropout.
    if getattr(config, NO_POSITIONS, False):  # A table of zeros has no effect, and transformers can load it.
        model.base_model.wpe.weight.requires_grad_(False).zero_()
    return model


def matrix_to_meta(module: Any, name: str, weight: Any) -> Any:
    if weight is None or weight.ndim < 2 or weight.is_meta:
        return None
    return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)


@torch.no_grad()
def _initialize_matrices(
    model: Any, draw: bool, take_block: TakeBlock, copier: "_WeightCopier | None"
) -> None:
    """Initializes module by module, as transformers does, and hands on each block once it is complete."""
    blocks, embeddings = set(build.all_blocks(model)), model.get_input_embeddings()
    # FSDP cannot shard a weight with two blocks, so those that share one, as in Zamba, stay with the root.
    shared = {model.get_submodule(name.rpartition(".")[0]) for name in build.tied_weight_names(model)}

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
        if module in blocks or module is model:
            for weight in module.parameters():  # A few architectures leave some to the constructor.
                if draw and type(weight) is torch.nn.Parameter and weight.is_cpu and weight.sum().isnan():
                    weight.normal_(0, getattr(model.config, "initializer_range", 0.02))
            if copier:
                copier.copy_into(model, module)
        if module in blocks and shared.isdisjoint(module.modules()):
            take_block(module)

    visit(model, model)


class _WeightCopier:
    """Copies from a model of the same shape. If its vocabulary has another size, those weights stay random."""

    def __init__(self, source: Any, name: str) -> None:
        self._name, self._weights = name, dict(source.named_parameters(remove_duplicate=False))
        self._shape = _depth_and_heads(source)
        self._copied: set[str] = set()

    def copy_into(self, model: Any, part: torch.nn.Module) -> None:
        """Copies those weights of one part of the model that have not been copied yet."""
        if _depth_and_heads(model) != self._shape:
            raise UserError(
                f"model.initial_weights: the architecture has {_depth_and_heads(model)}, and {self._name} has {self._shape}."
            )
        own, vocabulary = set(part.parameters()), build.vocabulary_weights(model)
        tables = {one.weight for one in model.modules() if isinstance(one, torch.nn.Embedding)}
        for name, weight in model.named_parameters():
            if weight not in own or name in self._copied:
                continue
            self._copied.add(name)
            stored = self._weights.get(name)
            fixed = slice(int(weight in tables or weight in vocabulary), None)
            if stored is None or stored.shape[fixed] != weight.shape[fixed]:
                found = "none" if stored is None else f"the shape {list(stored.shape)}"
                raise UserError(
                    f"model.initial_weights: the architecture's {name} has the shape {list(weight.shape)}, "
                    f"and {self._name} has {found}."
                )
            if stored.shape == weight.shape:
                weight.copy_(stored)
            elif weight not in vocabulary:  # Position embeddings, which mean the same in any model.
                weight[: len(stored)] = stored[: len(weight)]


def _depth_and_heads(model: Any) -> str:
    """Describes what comparing the shapes of weights would miss."""
    config = model.config.get_text_config()
    return f"{config.num_hidden_layers} layers of {getattr(config, 'num_attention_heads', 'no')} heads"
