"""The structure of a causal language model."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rayapp.errors import UserError, brief
from rayapp.models.config import is_reward_model
from rayapp.models.kernels import hub_kernels_allowed
from rayapp.recipe import Model


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def model_class(config: Any) -> Any:
    return AutoModelForSequenceClassification if config and is_reward_model(config) else AutoModelForCausalLM


def create(config: Any, model: Model, device: str) -> Any:
    """On the `meta` device, weights have shapes and no values."""
    try:
        with torch.device(device), hub_kernels_allowed(model.trust_remote_code):
            return model_class(config).from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=model.trust_remote_code
            )
    except Exception as error:  # Each architecture checks its config in its own way.
        raise UserError(
            f"model: transformers cannot build this {config.model_type}: {brief(error)}"
        ) from None


def stop_ids(model: Any, ours: Sequence[int]) -> tuple[int, ...]:
    """With those that the model came with."""
    own = model.generation_config.eos_token_id
    return tuple(dict.fromkeys([*ours, *(own if isinstance(own, list) else [own] * (own is not None))]))


def remove_dropout(model: Any) -> None:
    """For objectives that compare two passes. Some models keep their rates as plain numbers, or in the config."""
    model.original_config = copy.deepcopy(model.config)  # For the export.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                    setattr(holder, name, 0.0)


def blocks(model: Any) -> list[torch.nn.Module]:
    """The repeated layers, none of them inside another."""
    names = model._no_split_modules or ()

    def find(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            named = any(kind.__name__ in names for kind in type(child).__mro__)
            yield from [child] if named or isinstance(child, GradientCheckpointingLayer) else find(child)

    return list(dict.fromkeys(find(model)))


def linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Those inside the blocks, by name."""
    inside = {module for block in blocks(model) for module in block.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, torch.nn.Linear | Conv1D)
    }


def hidden_matrices(model: Any) -> list[torch.nn.Parameter]:
    """The weights of the linear maps between the embeddings and the head, stacks of experts included."""
    head = model.get_output_embeddings()
    others = (torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    excluded = {
        weight
        for module in model.modules()
        if module is head or isinstance(module, others)
        for weight in module.parameters()
    }
    return [
        weight
        for name, weight in model.named_parameters()
        if weight not in excluded
        and weight.ndim >= 2
        and min(weight.shape[-2:]) > 1
        and not any(word in name.rpartition(".")[2] for word in ("bias", "A_log", "embed"))
    ]
