"""Writes one model into a local folder, in the layout and types of its base."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rayapp.data.adapter_folders import whole_model
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models import companions, files
from rayapp.models.build import create
from rayapp.models.config import is_reward_model
from rayapp.models.experts import is_routing_bias
from rayapp.models.state import Weights, named_weights
from rayapp.models.stored_names import destinations, follow_names
from rayapp.recipe import Model

FILE_BYTES = 5 * 10**9
# Older versions stored these, and a model makes them itself.
_CONSTANTS = re.compile(r"(inv_freq|position_ids|(attn|attention)\.(masked_)?bias|causal_mask)$")


class ModelWriter:
    """Stores a model under the names that its base's files have."""

    def __init__(self, model: Any, settings: Model, dtype: str) -> None:
        self._model, self._base = model, settings.pretrained
        self._whole = self._base and whole_model(self._base)
        self._outline = create(getattr(model, "original_config", model.config), settings, "meta")
        keys = files.stored_keys(self._whole) if self._whole else []
        self._passed_on = self._for_other_loaders(keys)
        if keys:
            follow_names(self._outline, keys)
        self._types, self._type = self._choose_types(dtype)
        head = model.get_output_embeddings()
        self._tied = head is None or head.weight is model.get_input_embeddings().weight

    def describe(
        self, folder: Path, tokenizer: StoredTokenizer | None = None, tokens_folder: str = ""
    ) -> None:
        """Writes all but the weights."""
        if self._base:
            companions.copy_companions(self._base, folder)
        dtype = str(self._type).removeprefix("torch.")
        companions.write_config(self._model, self._base, dtype, self._tied, folder)
        companions.write_stop_tokens(self._model, self._base, tokenizer, folder)
        if tokenizer:
            companions.write_tokenizer(tokenizer, tokens_folder, self._base, folder)

    def write_weights(self, weights: Weights, folder: Path) -> None:
        rounded = ((names, self._rounded(names[0], weight)) for names, weight in weights)
        # Copies, as safetensors refuses tensors that are parts of one.
        own = (
            (key, one.clone(memory_format=torch.contiguous_format)) for key, one in self._as_stored(rounded)
        )
        sources = files.weight_files(str(self._whole)) if self._passed_on else []
        files.write_tensors(
            itertools.chain(own, files.read_tensors(sources, self._passed_on)), folder, FILE_BYTES
        )

    def require_round_trip(self) -> None:
        keys = [key for key, _ in self._as_stored(named_weights(self._outline))]
        found = {name for one in destinations(self._outline, keys).values() for name in one.names}
        for names, _ in named_weights(self._outline):
            if found.isdisjoint(names) and not self._is_left_out(names):
                raise ValueError(f"transformers would not find {names[0]} again")

    def _as_stored(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """A block at a time, since transformers may make one stored tensor of several."""
        copies = self._outline.all_tied_weights_keys
        named = (
            (min(names, key=copies.__contains__), weight)
            for names, weight in weights
            if not self._is_left_out(names)
        )
        for _, block in itertools.groupby(named, lambda one: _block_of(one[0])):
            yield from revert_weight_conversion(self._outline, dict(block)).items()

    def _is_left_out(self, names: list[str]) -> bool:
        return set(names) <= set(self._outline._keys_to_ignore_on_save or ())

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        if not weight.is_floating_point():
            return weight.cpu()
        if (dtype := self._types.get(name, self._type)) == torch.float16:
            require_float16_range(name, weight)
        return weight.detach().to("cpu", dtype)

    def _choose_types(self, dtype: str) -> tuple[dict[str, torch.dtype], torch.dtype]:
        """Those of some weights, and that of the rest."""
        state = self._outline.state_dict()
        if dtype == "auto" and self._whole:
            types, sizes = files.stored_types(self._outline, self._whole), Counter[torch.dtype]()
            for name, one in types.items():
                sizes[one] += state[name].numel()
            return types, sizes.most_common(1)[0][0]
        sensitive = self._outline._keep_in_fp32_modules_strict or ()
        kept = (name for name in state if is_routing_bias(name) or any(part in name for part in sensitive))
        return dict.fromkeys(kept, torch.float32), getattr(torch, "float32" if dtype == "auto" else dtype)

    def _for_other_loaders(self, keys: list[str]) -> set[str]:
        """Weights that the family knows of and transformers leaves, such as heads that predict further tokens."""
        known = self._outline._keys_to_ignore_on_load_unexpected
        if not known or is_reward_model(self._outline.config):
            return set()
        unused = (key for key, one in destinations(self._outline, keys).items() if not one.names)
        return {key for key in unused if re.search("|".join(known), key) and not _CONSTANTS.search(key)}


def require_float16_range(name: str, weight: Tensor) -> None:
    if (weight.half().isinf() & weight.isfinite()).any():
        raise UserError(f"{name} has values beyond the range of float16. Export it as bfloat16.")


def _block_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""
