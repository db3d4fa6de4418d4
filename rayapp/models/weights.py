"""A model's first weights, random or pretrained. Blocks are handed on one by one, so that they can be sharded."""

import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from rayapp import storage
from rayapp.data.tokenizer import explain_load_failure
from rayapp.errors import UserError
from rayapp.models.build import blocks
from rayapp.recipe import Model

TakeBlock = Callable[[torch.nn.Module], None]


def first_weights(outline: Any, settings: Model, seed: int | None, take_block: TakeBlock) -> Any:
    """With no seed, a checkpoint is about to be loaded, and nothing need be drawn or downloaded."""
    if not settings.pretrained:
        return initialise(outline, seed, take_block)
    if seed is not None or settings.trust_remote_code:
        return load_pretrained(settings.pretrained, settings.trust_remote_code, take_block)
    try:
        folder = storage.local_copy(settings.pretrained, weights=False)
        outline.generation_config = GenerationConfig.from_pretrained(folder)
    except OSError as error:  # Not every model has one.
        if storage.is_passing(error):
            raise
    return initialise(outline, None, take_block)


@torch.no_grad()
def initialise(model: Any, seed: int | None, take_block: TakeBlock) -> Any:
    """Fills an outline as transformers would. With no seed, only buffers get values: a checkpoint has the rest.

    On the CPU, so that a seed gives the same weights on any device and any number of workers.
    """
    torch.manual_seed(seed or 0)
    outermost = set(blocks(model))

    def visit(module: torch.nn.Module, owner: Any) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        for child in module.children():
            visit(child, owner)
        for weight in module.parameters(recurse=False):
            tied = not weight.is_meta
            if not tied:
                blank = torch.full(weight.shape, 0.0 if seed is None else math.nan, dtype=weight.dtype)
                torch.utils.swap_tensors(weight, torch.nn.Parameter(blank, weight.requires_grad))
            weight._is_hf_initialized = tied or seed is None  # type: ignore[attr-defined]
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        owner._init_weights(module)
        if module in outermost:
            _require_filled(module, model)
            take_block(module)

    visit(model, model)
    _require_filled(model, model)
    return model


def _require_filled(module: torch.nn.Module, model: Any) -> None:
    for name, weight in module.named_parameters():
        if type(weight) is torch.nn.Parameter and weight.is_cpu and weight.sum().isnan():
            raise UserError(f"model: transformers gives {type(model).__name__} no first value for {name}.")


def load_pretrained(name: str, trust_remote_code: bool, take_block: TakeBlock = lambda block: None) -> Any:
    """From safetensors only: the older .bin files are pickles."""
    read_weights = PreTrainedModel._load_pretrained_model

    def take_blocks_first(model: Any, *arguments: Any, **options: Any) -> Any:
        for block in blocks(model):
            take_block(block)
        report, offloaded = read_weights(model, *arguments, **options)
        _excuse_empty_shards(model, report)
        return report, offloaded

    # transformers reads only this worker's rows of a sharded weight, but has no hook for sharding it our way.
    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(take_blocks_first)):
        try:
            return AutoModelForCausalLM.from_pretrained(
                storage.local_copy(name),
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None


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
