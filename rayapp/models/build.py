"""Creates a transformers model from its config, and finds its blocks, towers and weight matrices."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rayapp.errors import UserError, brief
from rayapp.models.config import is_multimodal, is_reward_model
from rayapp.models.kernels import hub_kernels_allowed
from rayapp.recipe import Model

_TOWER_CONFIGS = ("vision_config", "audio_config")


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def model_class(config: Any) -> Any:
    if is_reward_model(config):
        return AutoModelForSequenceClassification
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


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


def stop_ids(model: Any, given: Sequence[int]) -> tuple[int, ...]:
    """The given stop tokens, followed by those of the model's generation config."""
    own = model.generation_config.eos_token_id
    return tuple(dict.fromkeys([*given, *(() if own is None else np.ravel(own).tolist())]))


def refuse_tokens_beyond(model: Any, decode: Callable[[list[int]], str]) -> None:
    """Raises a UserError on any input token without an embedding. A GPU would only fail an assertion."""
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: require_embedded(model, int(inputs[0].max()), decode)
    )


def require_embedded(model: Any, token: int, decode: Callable[[list[int]], str]) -> None:
    if token >= (rows := model.get_input_embeddings().num_embeddings):
        raise UserError(
            f"The input holds the token {decode([token])} (id {token:,}), and the model has embeddings "
            f"for only {rows:,} tokens. Use the model's own tokenizer and chat template."
        )


def remove_dropout(model: Any) -> None:
    """Sets every dropout rate to 0, including those kept as plain attributes or in the config."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                    setattr(holder, name, 0.0)


def blocks(model: Any) -> list[torch.nn.Module]:
    """The language model's repeated layers, none of them inside another."""
    towers = tower_modules(model)
    return [block for block in all_blocks(model) if block not in towers]


def all_blocks(model: Any) -> list[torch.nn.Module]:
    """The repeated layers of the language model and of any towers."""
    names = model._no_split_modules or ()

    def find(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            named = any(kind.__name__ in names for kind in type(child).__mro__)
            yield from [child] if named or isinstance(child, GradientCheckpointingLayer) else find(child)

    return list(dict.fromkeys(find(model)))


def linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The blocks' linear layers by name, except those that share a weight, as in Zamba."""
    tied, inside = tied_weight_names(model), {one for block in blocks(model) for one in block.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, torch.nn.Linear | Conv1D) and f"{name}.weight" not in tied
    }


def tied_weight_names(model: Any) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """False for subclasses that do more than multiply, such as Llama 4's router."""
    return type(layer) in (torch.nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear"


def expert_stacks(model: Any) -> list[str]:
    """The names of the 3-D weights that stack one matrix of every expert."""
    matrices = set(hidden_matrices(model))
    return [
        name
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and weight in matrices and re.search("expert|moe|mlp", name)
    ]


def hidden_matrices(model: Any) -> list[torch.nn.Parameter]:
    """The weights of the linear maps between the embeddings and the head, stacks of experts included."""
    head, towers = model.get_output_embeddings(), tower_modules(model)
    others = (torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    excluded = {
        weight
        for module in model.modules()
        if module is head or module in towers or isinstance(module, others)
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


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """New tokens start as the mean of the others, which leaves the model's predictions nearly as they were."""
    known = model.config.get_text_config().vocab_size
    if size > known:
        resize_vocabulary(model, size)
        for weight in vocabulary_weights(model):
            weight[known - size :] = weight[:known].mean(0)


def resize_vocabulary(model: Any, size: int) -> None:
    """Keeps any surplus of input embeddings over outputs, which Mllama has."""
    text = model.config.get_text_config()
    spare = model.get_input_embeddings().num_embeddings - text.vocab_size
    model.resize_token_embeddings(size + spare, mean_resizing=False)
    if spare:
        head = model.get_output_embeddings()
        head.weight, head.out_features = torch.nn.Parameter(head.weight.data[:size].clone()), size
        text.vocab_size = size


def vocabulary_weights(model: Any) -> set[torch.nn.Parameter]:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {weight for layer in layers if layer is not None for weight in layer.parameters()}


def tower_modules(model: Any) -> set[torch.nn.Module]:
    """The vision and audio towers and their projectors, with all their submodules."""
    config = model.config
    if "text_config" not in config.sub_configs:
        own = [getattr(config, key) for key in _TOWER_CONFIGS if key in config.sub_configs]
        towers = (
            one for one in model.modules() if any(vars(one).get("config") is part for part in own if part)
        )
        return {module for tower in towers for module in tower.modules()}
    parts = model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None)
    language = {module for part in parts if part is not None for module in part.modules()}
    return {module for module in model.modules() if language.isdisjoint(module.modules())}


def freeze_towers(model: Any) -> None:
    shared = set(model.get_input_embeddings().parameters())
    for module in tower_modules(model):
        for weight in set(module.parameters(recurse=False)) - shared:
            weight.requires_grad_(False)
