"""Converts a model's files to int8, one tensor at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.models import int8, key_mapping
from rayapp.models.build import expert_stacks, is_plain_linear, linear_layers
from rayapp.models.files import read_tensors, weight_files, write_json, write_tensors
from rayapp.models.metadata import stored_headers
from rayapp.models.pretrained import Note, stored_weights
from rayapp.models.state_dict import named_weights
from rayapp.recipe import Model
from rayapp.recipe.section import suggestion

FILE_BYTES = 1 << 30
# The routers of experts, and layers whose weight is read without calling them.
_NEVER_QUANTIZED = ("gate", "router", "shared_expert_gate", "dt_proj", "weights_proj")
# Weights that the model rescales in place, or whose type it gives to its activations.
_USED_DIRECTLY = {"rwkv": ("attention.output", "feed_forward.value"), "ergo": ("o_proj",)}


def layers_to_quantize(meta_model: Any, skip: Sequence[str]) -> dict[str, int]:
    """Maps each weight to quantize to its input axis. `skip` holds parts of names, such as mlp or layers.0."""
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
    axes = dict.fromkeys(stacks, 1) | {
        f"{name}.weight": int8.inputs_axis(one)
        for name, one in linear_layers(meta_model).items()
        if is_plain_linear(one)
    }
    in_float = [*skip, *_NEVER_QUANTIZED, *_USED_DIRECTLY.get(meta_model.config.model_type, ())]
    in_float += ["experts.gate_up_proj"] * bool(fused & set(skip))
    in_float += [*(meta_model._keep_in_fp32_modules or ()), *(meta_model._keep_in_fp32_modules_strict or ())]
    if not (chosen := {name: axis for name, axis in axes.items() if not _has(name, in_float)}):
        raise UserError(f"This {type(meta_model).__name__} has no linear layer left to quantize.")
    return chosen


def _has(name: str, parts: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


class Int8Converter:
    """Quantizes a stored model. Each weight keeps its stored name, by which other loaders know it."""

    def __init__(self, source: Model, meta_model: Any, skip: Sequence[str], note: Note) -> None:
        self._source, self._model, self._axes = source, meta_model, layers_to_quantize(meta_model, skip)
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
        if any(axis == 0 for axis in self._axes.values()):
            note("Only rayapp can run this int8 model: compressed-tensors has no Conv1D layers.")
        if left := sum(meta_model.get_parameter(name).numel() for name in self._axes.keys() - self._done):
            note(
                f"{left:,} weights stay in float, as the files hold several layers or experts in one tensor."
            )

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
        float_experts: list[str] = []

        def converted() -> Iterator[tuple[str, Tensor]]:
            done = 0
            for key, tensor in read_tensors(self.files, self._targets.keys() - rearranged.keys()):
                split = not self._llama4.isdisjoint(self._targets[key].names)
                for part, weight in int8.llama4_layers(key, tensor) if split else [(key, tensor)]:
                    stored = self._quantized(key, part, weight) if key in self.chosen else {part: weight}
                    if key in self.chosen:
                        sizes.append((weight.numel(), sum(one.nbytes for one in stored.values())))
                    elif split:
                        float_experts.append(part.removesuffix(".weight"))
                    yield from stored.items()
                if key in self.chosen:
                    advance(done := done + 1)
            yield from self._as_loaded({name for names in rearranged.values() for name in names})

        write_tensors(converted(), folder, FILE_BYTES)
        layers = {name.removesuffix(".weight") for name in self._done - self._stacks}
        packed = bool(self._done & self._stacks - self._llama4)
        entries = int8.config_entries(self._model, layers, packed, float_experts if self._llama4 else None)
        write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | entries)
        return sizes

    def _can_quantize(self, key: str, shape: list[int]) -> bool:
        names, converted, one_expert = self._targets[key]
        if len(names) != 1 or names[0] not in self._axes:
            return False
        if len(shape) != 2:
            return names[0] in self._llama4
        return one_expert and bool(re.search(r"experts\.\d+\..*weight$", key)) if converted else True

    def _quantized(self, key: str, part: str, tensor: Tensor) -> dict[str, Tensor]:
        (name,) = self._targets[key].names
        if not tensor.isfinite().all():
            raise UserError(f"{key} is damaged: it has values that are no numbers.")
        weight, scale = int8.quantize_weight(tensor, self._axes[name])
        if name in self._stacks and name not in self._llama4:
            return int8.pack_int32(part, weight, scale)
        return {f"{part}_scale": scale, part: weight}

    def _as_loaded(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        location, trust = str(self._source.pretrained), self._source.trust_remote_code
        loaded = stored_weights(location, trust, self._model.config, new_head=False) if names else {}
        return ((name, loaded[name].clone(memory_format=torch.contiguous_format)) for name in sorted(names))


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
