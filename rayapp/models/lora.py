"""LoRA through peft: adding adapters to a model, switching them off, and merging them."""

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from rayapp.errors import UserError
from rayapp.models.build import expert_stacks, is_plain_linear, linear_layers
from rayapp.models.config import is_reward_model
from rayapp.models.patching import patched
from rayapp.recipe.schema import Lora
from rayapp.recipe.section import suggestion

ADAPTER = "default"
_CONVERT_OLD_CONFIG = "peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers"
# Their fused kernels read `out_proj.weight` directly and would bypass an adapter, so peft refuses one.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def adapt(model: Any, settings: Lora, seed: int) -> None:
    """Adds adapters, and freezes everything else but a reward model's head and, if asked, the embeddings."""
    layers, stacks = _adaptable_layers(model), expert_stacks(model) if settings.experts else []
    if not (known := sorted({name.rpartition(".")[2] for name in (*layers, *stacks)})):
        raise UserError(f"model.lora: {type(model).__name__} has no blocks with linear layers to adapt.")
    targets = settings.targets or known
    if stacks and {"gate_proj", "up_proj"} <= set(targets):  # As the files of most mixtures call them.
        targets = [*targets, "gate_up_proj"]
    for target in settings.targets:
        fused = target in ("gate_proj", "up_proj") and "gate_up_proj" in {*targets} & {*known}
        if not (fused or _matching([*layers, *stacks], [target])):
            raise UserError(
                f"model.lora.targets: the blocks have no linear layer {target!r}, "
                f"only {', '.join(known)}.{suggestion(target, known)}"
            )
    stacks = _matching(stacks, targets)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=0.0 if stacks else settings.dropout,
        target_modules=_matching(layers, targets),
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    torch.manual_seed(seed)
    # peft would take these full names for those of transformers 4, and add the stacks to them.
    with patched(_CONVERT_OLD_CONFIG, lambda *_, **__: None):
        peft.inject_adapter_in_model(config, model, ADAPTER)
    if stacks:
        _finish_expert_adapters(model, settings.dropout)
    trained = [model.score] if is_reward_model(model.config) else []
    if settings.embeddings:
        trained += filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    for module in trained:
        module.requires_grad_(True)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def stacks_without_adapter(model: Any) -> list[str]:
    """The short names of the expert stacks that have no adapter."""
    left = set(map(plain_name, expert_stacks(model))) - adapted_weights(model).keys()
    return sorted({name.rpartition(".")[2] for name in left})


def adapted_weights(model: Any) -> dict[str, str]:
    """Maps each adapted weight's name in the plain model to the name of its LoRA layer."""
    return {
        plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): name
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }


def _matching(names: Iterable[str], targets: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{target}" for target in targets))]


def _finish_expert_adapters(model: Any, dropout: float) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, ParamWrapper) and not name.endswith(".base_layer"):
            # peft adds the adapter to the whole stack, and that sum would be kept for the backward pass.
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        elif isinstance(layer, peft.tuners.lora.Linear) and dropout:  # peft has none for stacks.
            layer.lora_dropout[ADAPTER] = torch.nn.Dropout(dropout)


def _adaptable_layers(model: Any) -> dict[str, torch.nn.Module]:
    mamba = model.config.get_text_config().model_type in _MAMBAS
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if is_plain_linear(layer) and not (mamba and name.endswith(".out_proj"))
    }


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Sets the adapters' scale to 0. peft's own switch flips `requires_grad`, which DDP and FSDP rely on."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def plain_name(name: str) -> str:
    return re.sub(r"(\.base_layer)+\.", ".", name)
