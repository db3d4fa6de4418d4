"""Converts a model's files to 8 or 4 bits, one tensor at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rayapp.errors import UserError
from rayapp.models import int8, key_mapping
from rayapp.models.build import expert_stacks, is_plain_linear, linear_layers
from rayapp.models.calibration import Calibration
from rayapp.models.files import read_tensors, weight_files, write_json, write_tensors
from rayapp.models.metadata import stored_headers
from rayapp.models.pretrained import Note, load_pretrained, stored_weights
from rayapp.models.rounding import Scheme, quantize_weight
from rayapp.models.state_dict import named_weights
from rayapp.recipe import Model
from rayapp.recipe.evaluation import Quantize
from rayapp.recipe.section import suggestion

FILE_BYTES = 1 << 30
_DEFAULT_GROUP_SIZE = 32
# The groups that vLLM's Marlin kernels take, and the layers that it joins into one.
_VLLM_GROUP_SIZES = (None, 32, 64, 128)
_VLLM_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# The routers of experts, and layers whose weight is read without calling them.
_NEVER_QUANTIZED = ("gate", "router", "shared_expert_gate", "dt_proj", "weights_proj")
# Weights that the model rescales in place, or whose type it gives to its activations.
_USED_DIRECTLY = {"rwkv": ("attention.output", "feed_forward.value"), "ergo": ("o_proj",)}


def layers_to_quantize(meta_model: Any, skip: Sequence[str]) -> dict[str, int]:
    """Maps each weight to quantize to its number of inputs. `skip` holds parts of names, such as mlp or layers.0."""
    stacks = expert_stacks(meta_model)
    linear = [name for name, one in meta_model.named_modules() if isinstance(one, int8.LINEAR)] + stacks
    fused = {
        part for part in ("gate_proj", "up_proj") if any(name.endswith(".gate_up_proj") for name in stacks)
    }
    for part in skip:
        if part not in ("lm_head", *fused) and not any(_has(name, [part]) for name in linear):
            known = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"There is no layer {part!r} to skip, only {', '.join(known)}.{suggestion(part, known)}"
            )
    inputs = {
        name: meta_model.get_parameter(name).shape[1 if int8.is_llama4_stack(meta_model, name) else 2]
        for name in stacks
    } | {
        f"{name}.weight": int8.weight_shape(one)[1]
        for name, one in linear_layers(meta_model).items()
        if is_plain_linear(one)
    }
    in_float = [*skip, *_NEVER_QUANTIZED, *_USED_DIRECTLY.get(meta_model.config.model_type, ())]
    in_float += ["experts.gate_up_proj"] * bool(fused & set(skip))
    in_float += [*(meta_model._keep_in_fp32_modules or ()), *(meta_model._keep_in_fp32_modules_strict or ())]
    if not (chosen := {name: count for name, count in inputs.items() if not _has(name, in_float)}):
        raise UserError(f"This {type(meta_model).__name__} has no linear layer left to quantize.")
    return chosen


def choose_scheme(settings: Quantize, inputs: dict[str, int], note: Note) -> Scheme:
    """One scheme serves all layers, since transformers reads all experts by one. Its groups must be whole."""
    size = _DEFAULT_GROUP_SIZE if settings.group_size is None else settings.group_size
    if size <= 0:
        return Scheme(settings.bits, None)
    if not (odd := [name for name, count in inputs.items() if count % size]):
        return Scheme(settings.bits, size)
    cause = f"{min(odd).removesuffix('.weight')} has {inputs[min(odd)]:,} inputs, which make no whole groups of {size:,}"
    if settings.group_size:
        raise UserError(f"{cause}. Choose a group size that divides them, or 0 for a scale for each channel.")
    note(f"{cause}, so each output channel gets one scale. That is less exact.")
    return Scheme(settings.bits, None)


def _has(name: str, parts: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


class Int8Converter:
    """Quantizes a stored model. Each weight keeps its stored name, by which other loaders know it."""

    def __init__(self, source: Model, meta_model: Any, settings: Quantize, note: Note) -> None:
        self._source, self._model, self._note = source, meta_model, note
        self._inputs = layers_to_quantize(meta_model, settings.skip)
        self._calibration: Calibration | None = None
        self.files = weight_files(location := str(source.pretrained))
        header = stored_headers(self.files)
        self._targets, self._stacks = key_mapping.map_keys(meta_model, header), set(expert_stacks(meta_model))
        self._llama4 = {name for name in self._stacks if int8.is_llama4_stack(meta_model, name)}
        _require_complete(location, meta_model, self._targets, note)
        key_mapping.require_floats(meta_model, header)
        state = meta_model.state_dict()
        for key, (names, converted, _) in self._targets.items():
            if names and not converted and header[key]["shape"] != list(state[names[0]].shape):
                raise UserError(
                    key_mapping.shape_message(location, key, header[key]["shape"], state[names[0]].shape)
                )
        self.chosen = {key for key, one in header.items() if self._can_quantize(key, one["shape"])}
        self._done = {self._targets[key].names[0] for key in self.chosen}
        if not self.chosen:
            raise UserError(f"This {type(meta_model).__name__} has no linear layer left to quantize.")
        self._scheme = choose_scheme(settings, {name: self._inputs[name] for name in self._done}, note)
        self._layers = {name.removesuffix(".weight") for name in self._done - self._stacks}
        self._dequantize = int8.needs_dequantizing(meta_model, self._layers)
        self._warn_of_other_loaders()
        if left := sum(meta_model.get_parameter(name).numel() for name in self._inputs.keys() - self._done):
            note(
                f"{left:,} weights stay in float, as the files hold several layers or experts in one tensor."
            )

    def calibrate(self, rows: Sequence[np.ndarray]) -> None:
        """Has the linear layers rounded by GPTQ, on these rows of tokens. It loads the whole model."""
        location, trust = str(self._source.pretrained), self._source.trust_remote_code
        stored = (self._targets[key].names[0] for key, _ in read_tensors(self.files, self.chosen))
        layers = [name.removesuffix(".weight") for name in stored if name not in self._stacks]
        self._calibration = Calibration(load_pretrained(location, trust, note=lambda _: None), rows, layers)
        if (tokens := sum(map(len, rows))) < (widest := max(self._inputs[name] for name in self._done)):
            self._note(
                f"Warning: {tokens:,} tokens are too few to calibrate layers of {widest:,} inputs. "
                "The model may be worse than without them."
            )
        if self._done & self._stacks:
            self._note("The experts are rounded without calibration.")

    def write(self, folder: Path, advance: Callable[[int], None]) -> list[tuple[int, int]]:
        """Writes into a folder that has the model's config. `advance` gets the number of tensors done.

        Returns each quantized layer's number of weights, and its bytes with its scales.
        """
        sizes: list[tuple[int, int]] = []
        # Beside quantized weights, transformers drops float ones that it would have to rearrange.
        rearranged = {
            key: one.names
            for key, one in self._targets.items()
            if one.converted and one.names and key.endswith(".weight") and key not in self.chosen
        }
        in_float: list[str] = []

        def converted() -> Iterator[tuple[str, Tensor]]:
            done = 0
            for key, tensor in read_tensors(self.files, self._targets.keys() - rearranged.keys()):
                split = not self._llama4.isdisjoint(self._targets[key].names)
                for part, weight in int8.llama4_layers(key, tensor) if split else [(key, tensor)]:
                    stored = self._quantized(key, part, weight) if key in self.chosen else {part: weight}
                    if key in self.chosen:
                        sizes.append((weight.numel(), sum(one.nbytes for one in stored.values())))
                    else:
                        in_float.extend(_layer_names(part, weight))
                    yield from stored.items()
                if key in self.chosen:
                    advance(done := done + 1)
            for name, weight in self._as_loaded({name for names in rearranged.values() for name in names}):
                in_float.extend(_layer_names(name, weight))
                yield name, weight

        write_tensors(converted(), folder, FILE_BYTES)
        entries = int8.config_entries(self._model, self._scheme, self._layers, in_float, self._dequantize)
        write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | entries)
        return sizes

    def _warn_of_other_loaders(self) -> None:
        if any(isinstance(self._model.get_submodule(name), Conv1D) for name in self._layers):
            self._note("Only rayapp can run this quantized model: compressed-tensors has no Conv1D layers.")
        if self._scheme.group_size not in _VLLM_GROUP_SIZES:
            self._note("Warning: vLLM's usual kernels take only groups of 32, 64 or 128.")
        for parts in _VLLM_JOINED:
            owners = {key.removesuffix(f"{parts[0]}.weight") for key in self._targets}
            joined = ({f"{owner}{part}.weight" for part in parts} & self._targets.keys() for owner in owners)
            if any(keys & self.chosen and keys - self.chosen for keys in joined):
                self._note(f"Warning: vLLM loads {', '.join(parts)} only if all or none of them are skipped.")
        if self._stacks - self._inputs.keys():
            self._note("Warning: vLLM may not load skipped experts, which are laid out for transformers.")

    def _can_quantize(self, key: str, shape: list[int]) -> bool:
        names, converted, one_expert = self._targets[key]
        if len(names) != 1 or names[0] not in self._inputs:
            return False
        if len(shape) != 2:
            return names[0] in self._llama4
        return one_expert and bool(re.search(r"experts\.\d+\..*weight$", key)) if converted else True

    def _quantized(self, key: str, part: str, tensor: Tensor) -> dict[str, Tensor]:
        (name,) = self._targets[key].names
        if not tensor.isfinite().all():
            raise UserError(f"{key} is damaged: it has values that are no numbers.")
        layer = name.removesuffix(".weight")
        conv1d = layer in self._layers and isinstance(self._model.get_submodule(layer), Conv1D)
        hessian = self._calibration.hessian(layer) if self._calibration else None
        integers, scale = quantize_weight(tensor.T if conv1d else tensor, self._scheme, hessian)
        if (
            name in self._stacks or self._dequantize
        ):  # transformers multiplies these out in their scales' type.
            scale = scale.float()
        return int8.stored_tensors(part, integers, scale, self._scheme, conv1d)

    def _as_loaded(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        location, trust = str(self._source.pretrained), self._source.trust_remote_code
        loaded = stored_weights(location, trust, self._model.config, new_head=False) if names else {}
        return ((name, loaded[name].clone(memory_format=torch.contiguous_format)) for name in sorted(names))


def _layer_names(key: str, weight: Tensor) -> list[str]:
    """The layers that vLLM makes of a stored weight. It looks up all experts by the names of the first."""
    owner, _, name = key.rpartition(".")
    if name == "weight":
        return [owner] if weight.ndim > 1 else []
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return [f"{owner}.0.{part}" for part in parts] if weight.ndim == 3 and owner.endswith("experts") else []


def _require_complete(
    location: str, meta_model: Any, targets: dict[str, key_mapping.KeyTarget], note: Note
) -> None:
    found = {name for one in targets.values() for name in one.names}
    missing = [names[0] for names, _ in named_weights(meta_model) if found.isdisjoint(names)]
    missing = _without(missing, meta_model._keys_to_ignore_on_load_missing)
    unused = [key for key, one in targets.items() if not one.names]
    unused = _without(unused, ["inv_freq$", *(meta_model._keys_to_ignore_on_load_unexpected or ())])
    parts = Counter(name for one in targets.values() if one.one_expert for name in one.names)
    missing += [f"a part of {name}" for name in parts if parts[name] % len(meta_model.get_parameter(name))]
    if missing:
        raise UserError(key_mapping.missing_message(location, meta_model, missing, unused))
    if unused:
        note(key_mapping.unused_message(location, meta_model, unused))


def _without(names: list[str], patterns: Iterable[str] | None) -> list[str]:
    return [name for name in names if not any(re.search(one, name) for one in patterns or ())]
