"""Merges trained LoRA adapters into the base's weights, and writes them as a peft folder."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rayapp.data.adapter_folders import ADAPTER_WEIGHTS
from rayapp.models.config import is_multimodal, is_reward_model
from rayapp.models.files import save_tensors
from rayapp.models.lora import ADAPTER, adapted_weights, plain_name
from rayapp.models.state import Weights, named_weights


class Merger:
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
