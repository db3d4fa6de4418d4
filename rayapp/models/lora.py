"""Low-rank adapters, through peft: adding them, switching them off, and merging them for export."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rayapp import storage
from rayapp.errors import UserError
from rayapp.models.build import linear_layers
from rayapp.models.config import is_reward_model
from rayapp.models.experts import routers
from rayapp.recipe.schema import Lora
from rayapp.recipe.section import suggestion

_ADAPTER = "default"
# Their fused kernels read the weight of `out_proj` past any adapter, so peft refuses it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

Weights = Iterator[tuple[list[str], Tensor]]


def adapt(model: Any, settings: Lora, seed: int) -> None:
    """Freezes all but the adapters, a reward model's head and, if asked, the embeddings."""
    layers = _adaptable_layers(model)
    known = sorted({name.rpartition(".")[2] for name in layers})
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise UserError(
                f"model.lora.targets: the blocks have no linear layer {target!r}, "
                f"only {', '.join(known)}.{suggestion(target, known)}"
            )
    endings = tuple(f".{target}" for target in settings.targets or known)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=[name for name in layers if f".{name}".endswith(endings)],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    torch.manual_seed(seed)
    peft.inject_adapter_in_model(config, model, _ADAPTER)
    whole = [model.score] if is_reward_model(model.config) else []
    if settings.embeddings:
        whole += filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    for module in whole:
        module.requires_grad_(True)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def _adaptable_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Some routers, as Llama 4's, are linear layers that go on to choose the experts."""
    choosing = {one.module for one in routers(model) if type(one.module) is not torch.nn.Linear}
    mamba = model.config.model_type in _MAMBAS
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if layer not in choosing and not (mamba and name.endswith(".out_proj"))
    }


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """By its scale. peft's own switch flips `requires_grad`, which DDP and FSDP have taken note of."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1)


class Merger:
    """Turns the weights of an adapted model into those of a plain one, keeping the adapter's as they pass."""

    def __init__(self, model: Any, stored: dict[str, Tensor]) -> None:
        """`stored` weights stand in for the frozen ones, whose rounding would undo much of an earlier stage."""
        self._model, self._config, self._stored = model, model.peft_config[_ADAPTER], stored
        self._adapter: dict[str, Tensor] = {}

    def merged(self, weights: Weights) -> Weights:
        trained = {name for name, weight in self._model.named_parameters() if weight.requires_grad}
        waiting: dict[str, Tensor] = {}
        for names, weight in weights:
            name = names[0].replace(f".{_ADAPTER}.", ".")
            if names[0] in trained:
                self._adapter[name] = weight.cpu()
            else:
                weight = self._stored.get(name.replace(".base_layer.", "."), weight).to(weight.device)
            if name.endswith((".base_layer.weight", ".lora_A.weight")):
                waiting[name] = weight
            elif (layer := name.removesuffix(".lora_B.weight")) != name:
                change = (
                    weight
                    @ waiting.pop(f"{layer}.lora_A.weight")
                    * (self._config.lora_alpha / self._config.r)
                )
                turned = isinstance(self._model.get_submodule(layer).base_layer, Conv1D)
                base = waiting.pop(f"{layer}.base_layer.weight").float()
                yield [f"{layer}.weight"], base + (change.T if turned else change)
            else:
                plain = [one.replace(".base_layer.", ".") for one in names]
                yield plain, weight.float() if weight.is_floating_point() else weight

    def save_adapter(self, base: str, uri: str) -> None:
        """After `merged` has run to its end."""
        reward = is_reward_model(self._model.config)
        self._config.task_type = "SEQ_CLS" if reward else "CAUSAL_LM"
        self._config.base_model_name_or_path, self._config.inference_mode = base, True
        tensors = {f"base_model.model.{name}": weight.contiguous() for name, weight in self._adapter.items()}
        with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
            self._config.save_pretrained(folder)
            safetensors.torch.save_file(tensors, Path(folder, "adapter_model.safetensors"), {"format": "pt"})
            storage.upload_folder(folder, uri)
