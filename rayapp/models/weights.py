"""A model's first weights, random or pretrained. Blocks are handed on one by one, so that they can be sharded."""

import copy
import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig, PreTrainedModel

from rayapp import storage
from rayapp.data.tokenizer import explain_load_failure
from rayapp.errors import UserError
from rayapp.models.build import blocks, create, model_class
from rayapp.models.config import NO_POSITIONS, from_pretrained, is_reward_model
from rayapp.models.kernels import hub_kernels_allowed
from rayapp.models.transplanting import Donor, grow_vocabulary
from rayapp.recipe import Model

TakeBlock = Callable[[torch.nn.Module], None]


def first_weights(
    config: Any, settings: Model, seed: int | None, take_block: TakeBlock, dtype: torch.dtype = torch.float32
) -> Any:
    """With no seed, a checkpoint is about to be loaded, and nothing need be drawn or downloaded.

    Drawn on the CPU, so that a seed gives the same weights on any device and any number of workers.
    """
    model = _first_weights(config, settings, seed, take_block, dtype)
    if getattr(config, NO_POSITIONS, False):  # A table of zeros is none, and transformers loads it.
        model.base_model.wpe.weight.requires_grad_(False).zero_()
    return model


def _first_weights(
    config: Any, settings: Model, seed: int | None, take_block: TakeBlock, dtype: torch.dtype
) -> Any:
    # Whether weights are really tied shows only in their files: transformers unties those that differ.
    if settings.pretrained and (seed is not None or getattr(config, "tie_word_embeddings", False)):
        stored = config if is_reward_model(config) else from_pretrained(settings)  # With its own vocabulary.
        model = load_pretrained(settings.pretrained, settings.trust_remote_code, take_block, stored, dtype)
        grow_vocabulary(model, config.get_text_config().vocab_size)
        return model
    donor = None
    if settings.initial_weights and seed is not None:
        giver = load_pretrained(
            settings.initial_weights, settings.trust_remote_code, dtype="auto", whole=True
        )
        donor = Donor(giver, settings.initial_weights)
    torch.manual_seed(seed or 0)
    # Vectors and buffers are made as usual, since some get their values only in a constructor.
    with register_module_parameter_registration_hook(_outline_matrix):
        model = create(config, settings, "cpu")
    _fill_matrices(model, seed is not None, take_block, donor)
    if settings.pretrained:
        try:
            folder = storage.local_copy(settings.pretrained, weights=False)
            model.generation_config = GenerationConfig.from_pretrained(folder)
        except OSError as error:  # Not every model has one.
            if storage.is_passing(error):
                raise
    return model


def _outline_matrix(module: Any, name: str, weight: Any) -> Any:
    if weight is None or weight.ndim < 2 or weight.is_meta:
        return None
    return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)


@torch.no_grad()
def _fill_matrices(model: Any, draw: bool, take_block: TakeBlock, donor: Donor | None) -> None:
    """As transformers would, module by module."""
    outermost = set(blocks(model))
    embeddings = model.get_input_embeddings()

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
        if module in outermost:
            take_block(module)

    visit(model, model)


def load_pretrained(
    name: str,
    trust_remote_code: bool,
    take_block: TakeBlock = lambda block: None,
    config: Any = None,
    dtype: torch.dtype | str = torch.float32,
    prepare: Callable[[Any], None] | None = None,
    whole: bool = False,
) -> Any:
    """From safetensors only: the older .bin files are pickles. A `config` may make it a reward model.

    `prepare` gets the model before it has weights. If it must be `whole`, none are made up.
    """
    read_weights = PreTrainedModel._load_pretrained_model

    def take_blocks_first(model: Any, *arguments: Any, **options: Any) -> Any:
        if prepare:
            prepare(model)
        for block in blocks(model):
            take_block(block)
        report, offloaded = read_weights(model, *arguments, **options)
        _excuse_empty_shards(model, report)
        return report, offloaded

    # transformers reads only this worker's rows of a sharded weight, but has no hook for sharding it our way.
    with (
        patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(take_blocks_first)),
        hub_kernels_allowed(trust_remote_code),
    ):
        try:
            model, report = model_class(config).from_pretrained(
                storage.local_copy(name),
                config=config,
                dtype=dtype,
                output_loading_info=True,
                use_safetensors=True,
                use_kernels=False,
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None
    if whole and report["missing_keys"]:
        raise UserError(
            f"{name} is not a whole {type(model).__name__}: it lacks {min(report['missing_keys'])}."
        )
    if "score.weight" in report["missing_keys"]:  # A new head begins with no preference, on every worker.
        torch.nn.init.zeros_(model.score.weight)
    return model


def stored_weights(name: str, trust_remote_code: bool, config: Any) -> dict[str, torch.Tensor]:
    """In the type of their files, from which they are then mapped without taking memory."""
    config = copy.deepcopy(config)
    config.dtype = None
    return load_pretrained(name, trust_remote_code, config=config, dtype="auto").state_dict()


def _excuse_empty_shards(model: Any, report: Any) -> None:
    """With more workers than experts, some hold none, which transformers takes for a failure to stack them."""
    for name, weight in list(model.named_parameters()):
        if weight.is_meta and hasattr(weight, "to_local") and not weight.to_local().numel():
            empty = torch.nn.Parameter(torch.empty_like(weight, device=weight.device_mesh.device_type))
            empty._is_hf_initialized = True  # type: ignore[attr-defined]
            owner, _, own_name = name.rpartition(".")
            model.get_submodule(owner).register_parameter(own_name, empty)
            report.conversion_errors.pop(name, None)
            report.missing_keys.discard(name)
