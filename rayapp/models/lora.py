"""LoRA through peft: adding adapters to a model, switching them off, and merging them."""

import copy
import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from rayapp.data.adapter_folders import ADAPTER_WEIGHTS
from rayapp.errors import UserError
from rayapp.models.build import expert_stacks, is_plain_linear, linear_layers
from rayapp.models.config import is_multimodal, is_reward_model
from rayapp.models.files import save_tensors
from rayapp.models.linear import features
from rayapp.models.patching import patched
from rayapp.models.state_dict import Weights, named_weights
from rayapp.recipe.model import Lora
from rayapp.recipe.section import suggestion

ADAPTER = "default"
_CONVERT_OLD_CONFIG = "peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers"
# Their fused kernels read `out_proj.weight` directly and would bypass an adapter, so peft refuses one.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def add_lora(model: Any, settings: Lora, seed: int) -> None:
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
    with patched(_CONVERT_OLD_CONFIG, lambda *_, **__: None), _with_full_shapes(layers.values()):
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


@contextmanager
def _with_full_shapes(layers: Iterable[Any]) -> Iterator[None]:
    """peft reads a Conv1D's widths from its weight, which may be quantized, unless that has DeepSpeed's attribute."""
    weights = {layer.weight: features(layer) for layer in layers if isinstance(layer, Conv1D)}
    for weight, shape in weights.items():
        weight.ds_shape = shape
    yield
    for weight in weights:
        del weight.ds_shape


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


class LoraMerger:
    """Merges LoRA weights one at a time, and keeps the adapter's own for `write_adapter`."""

    def __init__(self, model: Any, stored: dict[str, Tensor]) -> None:
        """`stored` replaces the frozen weights, which may be rounded enough to undo an earlier stage."""
        self._model, self._config, self._stored = model, model.peft_config[ADAPTER], stored
        self._adapter: dict[str, Tensor] = {}

    def merged(self, weights: Weights) -> Weights:
        """Given the trained weights, yields all those of the merged model."""
        given = {names[0]: weight.cpu() for names, weight in weights}
        layers = adapted_weights(self._model)
        for names, weight in named_weights(self._model):
            if weight.requires_grad:  # peft wants a tied head under its own name too.
                self._adapter |= {one.replace(f".{ADAPTER}.", "."): given[names[0]].clone() for one in names}
            plain = list(map(plain_name, names))
            value = given.get(names[0], self._stored.get(plain[0]))
            if value is not None and ".lora_" not in names[0]:
                yield plain, value + self._delta(layers[plain[0]], given) if plain[0] in layers else value

    def _delta(self, name: str, given: dict[str, Tensor]) -> Tensor:
        layer, rank = self._model.get_submodule(name), self._config.r
        down, up = (given[f"{name}.lora_{part}.{ADAPTER}.weight"] for part in "AB")
        scale, base = self._config.lora_alpha / rank, layer.get_base_layer()
        if not isinstance(layer, ParamWrapper):
            return scale * ((up @ down).T if isinstance(base, Conv1D) else up @ down)
        # e: experts, r: rank. peft lays out the two factors in these orders.
        result = "eio" if getattr(base, "is_transposed", False) else "eoi"
        return scale * torch.einsum(
            f"ore,eri->{result}", up.unflatten(1, (rank, -1)), down.unflatten(0, (-1, rank))
        )

    def write_adapter(self, base: str, folder: Path) -> None:
        """Call this after consuming all of `merged`."""
        config = copy.deepcopy(self._config)
        config.task_type = "SEQ_CLS" if is_reward_model(self._model.config) else "CAUSAL_LM"
        config.base_model_name_or_path, config.inference_mode = base, True
        # Full names: peft would take a short one, such as up_proj, to mean the experts too, at twice the rank.
        config.target_modules = {
            name
            for name in adapted_weights(self._model).values()
            if not isinstance(self._model.get_submodule(name), ParamWrapper)
        }
        whole = {name.rpartition(".")[0] for name in self._adapter if ".lora_" not in name}
        config.modules_to_save = sorted(whole) or None
        if is_multimodal(self._model.config):  # For this, peft's loader looks up the class.
            kind, config.task_type = type(self._model), None
            config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=config.auto_mapping)
        tensors = {f"base_model.model.{name}": weight.contiguous() for name, weight in self._adapter.items()}
        save_tensors(tensors, folder / ADAPTER_WEIGHTS)
