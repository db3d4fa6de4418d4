"""Create or load a causal language model, and set it up for training."""

import copy
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from rayapp import storage
from rayapp.data.tokenizer import explain_load_failure
from rayapp.errors import UserError, brief
from rayapp.recipe import Model


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def create(config: Any, model: Model, device: str = "cpu") -> Any:
    """With random weights, or with none on the `meta` device."""
    try:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=model.trust_remote_code
            )
    except Exception as error:  # Each architecture checks its config in its own way.
        raise UserError(
            f"model: transformers cannot build this {config.model_type}: {brief(error)}"
        ) from None


def load_pretrained(name: str, trust_remote_code: bool) -> Any:
    """From safetensors only: the older .bin files are pickles."""
    try:
        with storage.local_folder(name) as folder:
            return AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=trust_remote_code
            )
    except Exception as error:
        raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None


def build(config: Any, model: Model, seed: int) -> Any:
    # Made on the CPU, so that a seed gives the same weights on any device.
    torch.manual_seed(seed)
    return (
        load_pretrained(model.pretrained, model.trust_remote_code)
        if model.pretrained
        else create(config, model)
    )


def checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
    model.activation_checkpointing_enable()


def blocks(model: Any) -> list[torch.nn.Module]:
    names = model._no_split_modules or ()
    return [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names
    ]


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
