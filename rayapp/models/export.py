"""Exports a trained or loaded model, and any adapter, as folders that load without rayapp."""

import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, bases_of, find_file, full_model_location
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError, brief
from rayapp.models import files, side_files
from rayapp.models.build import create
from rayapp.models.config import from_pretrained, is_reward_model
from rayapp.models.experts import is_routing_bias
from rayapp.models.key_mapping import map_keys, save_in_layout_of
from rayapp.models.pretrained import Note, load_pretrained, stored_weights
from rayapp.models.quantized_base import quantized_weights
from rayapp.models.state_dict import Weights, local, named_weights
from rayapp.recipe import Model

FILE_BYTES = 5 * 10**9
# Buffers that older versions of transformers stored, and that a model computes itself.
_CONSTANTS = re.compile(r"(inv_freq|position_ids|(attn|attention)\.(masked_)?bias|causal_mask)$")


def export_trained(
    model: Any,
    weights: Weights,
    settings: Model,
    tokenizer: StoredTokenizer,
    tokens_folder: str,
    uri: str,
    adapter_uri: str | None = None,
    dtype: str = "float32",
) -> None:
    """Writes the model to `uri` with any adapter merged in, and the adapter alone to `adapter_uri`."""
    base, trust = settings.pretrained, settings.trust_remote_code
    if settings.lora and base:
        from rayapp.models.lora import LoraMerger

        plain = merged_folder(base, trust)
        merger = LoraMerger(model, stored_weights(plain, trust, model.original_config, new_head=True))
        weights = merger.merged(weights)
    with staged(uri) as folder:
        writer = ModelWriter(model, settings, dtype)
        writer.write_side_files(folder, tokenizer, tokens_folder)
        writer.write_weights(weights, folder)
    if settings.lora and base and adapter_uri:
        with staged(adapter_uri) as folder:
            writer.write_side_files(folder, tokenizer, tokens_folder)
            (folder / "config.json").unlink()  # With it, transformers would look for the base here.
            # peft cannot stack adapters, and takes the base's config as it is.
            if has_own_base := plain != base or bool(settings.config):
                (folder / "base").mkdir()
                side_files.copy_model(plain, folder / "base")
            if settings.config:
                side_files.change_config(model, settings.config, folder / "base")
            merger.write_adapter(storage.join(adapter_uri, "base") if has_own_base else base, folder)


def dry_run_export(
    model: Any, settings: Model, tokenizer: StoredTokenizer, tokens_folder: str, dtype: str
) -> None:
    """Runs all of an export but the writing of weights, so that no run trains to its end and then fails."""
    try:
        writer = ModelWriter(model, settings, dtype)
        with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
            writer.write_side_files(Path(folder), tokenizer, tokens_folder)
            from_pretrained(settings.model_copy(update={"pretrained": folder, "config": {}}))
        writer.require_round_trip()
        if dtype == "float16":
            quantized = quantized_weights(model)
            for name, weight in model.named_parameters():
                if weight not in quantized:
                    require_float16_range(name, local(weight))
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise UserError(f"model: this {type(model).__name__} could not be exported: {brief(error)}") from None


def write_loaded(model: Any, settings: Model, dtype: str, folder: Path) -> None:
    """Exports a model that was loaded from `settings.pretrained`."""
    writer = ModelWriter(model, settings, dtype)
    writer.write_side_files(folder)
    writer.write_weights(named_weights(model), folder)


def merged_folder(location: str, trust_remote_code: bool, note: Note = lambda _: None) -> str:
    """Merges an adapter into a cached folder, from which workers read their shards. Returns a model as is."""
    if len(chain := [location, *bases_of(location)]) == 1:
        return location
    from filelock import FileLock

    folders = (storage.local_copy(one) for one in chain)
    stamps = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for folder in filter(os.path.isdir, folders)
        for file in sorted(Path(folder).glob("*.*"))
    ]
    # The paths of a hub model's files name its revision.
    snapshots = [find_file(one, name) for one in chain for name in (ADAPTER_CONFIG, "config.json")]
    merged = Path(storage.cached_files(location, (), [chain, stamps, snapshots]), "merged")
    with FileLock(f"{merged}.lock"):
        if not merged.exists():
            model = load_pretrained(location, trust_remote_code, note=note)
            settings = Model(pretrained=location, trust_remote_code=trust_remote_code)
            with storage.model_folder(str(merged), overwrite=False) as folder:
                write_loaded(model, settings, "float32", folder)
    return str(merged)


@contextmanager
def staged(uri: str) -> Iterator[Path]:
    """Yields a local folder whose files then replace those at `uri`. It lies beside it, as /tmp may be small."""
    beside = Path(uri).parent if storage.is_local(uri) else None
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".rayapp-", beside) as folder:
        yield Path(folder)
        # An earlier export may have split its weights into other files.
        for name in set(storage.list_names(uri)) - set(os.listdir(folder)):
            if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", name):
                storage.remove(storage.join(uri, name))
        storage.upload_model(folder, uri)


class ModelWriter:
    """Writes one model into a local folder, in the key layout and dtypes of its base's files."""

    def __init__(self, model: Any, settings: Model, dtype: str) -> None:
        self._model, self._base, self._changed_keys = model, settings.pretrained, settings.config
        self._full_base = self._base and full_model_location(self._base)
        self._meta_model = create(getattr(model, "original_config", model.config), settings, "meta")
        keys = files.stored_keys(self._full_base) if self._full_base else []
        self._unused_keys = self._keys_for_other_loaders(keys)
        if keys:
            save_in_layout_of(self._meta_model, keys)
        self._types, self._type = self._choose_types(dtype)
        head = model.get_output_embeddings()
        self._tied = head is None or head.weight is model.get_input_embeddings().weight

    def write_side_files(
        self, folder: Path, tokenizer: StoredTokenizer | None = None, tokens_folder: str = ""
    ) -> None:
        if self._base:
            side_files.copy_side_files(self._base, folder)
        dtype = str(self._type).removeprefix("torch.")
        side_files.write_config(self._model, self._base, dtype, self._tied, folder)
        if self._base and self._changed_keys:
            side_files.change_config(self._model, self._changed_keys, folder)
        side_files.write_stop_tokens(self._model, self._base, tokenizer, folder)
        if tokenizer:
            side_files.write_tokenizer(tokenizer, tokens_folder, self._base, folder)

    def write_weights(self, weights: Weights, folder: Path) -> None:
        cast = ((names, self._cast(names[0], weight)) for names, weight in weights)
        # Cloned, since safetensors refuses tensors that share memory.
        own = ((key, one.clone(memory_format=torch.contiguous_format)) for key, one in self._as_stored(cast))
        sources = files.weight_files(str(self._full_base)) if self._unused_keys else []
        files.write_tensors(
            itertools.chain(own, files.read_tensors(sources, self._unused_keys)), folder, FILE_BYTES
        )

    def require_round_trip(self) -> None:
        keys = [key for key, _ in self._as_stored(named_weights(self._meta_model))]
        found = {name for one in map_keys(self._meta_model, keys).values() for name in one.names}
        for names, _ in named_weights(self._meta_model):
            if found.isdisjoint(names) and not self._is_left_out(names):
                raise ValueError(f"transformers would not find {names[0]} again")

    def _as_stored(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Converts to the stored layout a block at a time, since one stored tensor may join several weights."""
        copies = self._meta_model.all_tied_weights_keys
        named = (
            (min(names, key=copies.__contains__), weight)
            for names, weight in weights
            if not self._is_left_out(names)
        )
        for _, block in itertools.groupby(named, lambda one: _block_of(one[0])):
            yield from revert_weight_conversion(self._meta_model, dict(block)).items()

    def _is_left_out(self, names: list[str]) -> bool:
        return set(names) <= set(self._meta_model._keys_to_ignore_on_save or ())

    def _cast(self, name: str, weight: Tensor) -> Tensor:
        if not weight.is_floating_point():
            return weight.cpu()
        if (dtype := self._types.get(name, self._type)) == torch.float16:
            require_float16_range(name, weight)
        return weight.detach().to("cpu", dtype)

    def _choose_types(self, dtype: str) -> tuple[dict[str, torch.dtype], torch.dtype]:
        """Returns the dtypes of particular weights, and the dtype of all others."""
        state = self._meta_model.state_dict()
        if dtype == "auto" and self._full_base:
            types, sizes = files.stored_types(self._meta_model, self._full_base), Counter[torch.dtype]()
            for name, one in types.items():
                sizes[one] += state[name].numel()
            return types, sizes.most_common(1)[0][0]
        sensitive = self._meta_model._keep_in_fp32_modules_strict or ()
        kept = (name for name in state if is_routing_bias(name) or any(part in name for part in sensitive))
        return dict.fromkeys(kept, torch.float32), getattr(torch, "float32" if dtype == "auto" else dtype)

    def _keys_for_other_loaders(self, keys: list[str]) -> set[str]:
        """Stored weights that transformers knowingly ignores, such as multi-token prediction heads."""
        known = self._meta_model._keys_to_ignore_on_load_unexpected
        if not known or is_reward_model(self._meta_model.config):
            return set()
        unused = (key for key, one in map_keys(self._meta_model, keys).items() if not one.names)
        return {key for key in unused if re.search("|".join(known), key) and not _CONSTANTS.search(key)}


def require_float16_range(name: str, weight: Tensor) -> None:
    if (weight.half().isinf() & weight.isfinite()).any():
        raise UserError(f"{name} has values beyond the range of float16. Export it as bfloat16.")


def _block_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""
