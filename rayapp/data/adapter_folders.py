"""Finds the files of a model or a peft adapter, and an adapter's base, in a folder, a bucket or the hub."""

import functools
from pathlib import Path
from typing import Any

from rayapp import storage
from rayapp.errors import UserError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_CHAIN = 8


def is_hub_name(location: str) -> bool:
    return storage.is_local(location) and not storage.exists(location)


def find_file(location: str, name: str) -> str | None:
    """The path or URI of one of a model's files, or None if it is missing. A file on the hub is downloaded."""
    if is_hub_name(location):
        return _download(location, name)
    return uri if storage.exists(uri := storage.join(location, name)) else None


def adapter_config(location: str) -> dict[str, Any] | None:
    """The content of adapter_config.json, or None if the location holds no adapter."""
    uri = find_file(location, ADAPTER_CONFIG)
    return storage.read_json(uri) if uri else None


def bases_of(location: str) -> list[str]:
    """An adapter's base, that base's base, and so on. A folder with a model and an adapter is its own base."""
    bases: list[str] = []
    while base := _declared_base(location):
        bases.append(base)
        if base == location:
            break
        if len(bases) > _MAX_CHAIN:
            raise UserError(f"The adapter {location} leads to no model: its bases are adapters without end.")
        location = base
    return bases


def base_of(location: str) -> str | None:
    return next(iter(bases_of(location)), None)


def full_model_location(location: str) -> str:
    """The end of the chain of bases: the location with config.json and all the weights."""
    return [location, *bases_of(location)][-1]


def tokenizer_location(location: str) -> str:
    """The location itself, or its base if it is an adapter that was saved without a tokenizer."""
    base = base_of(location)
    if base in (None, location) or find_file(location, "tokenizer_config.json"):
        return location
    return tokenizer_location(str(base))


def _declared_base(location: str) -> str | None:
    if (config := adapter_config(location)) is None:
        return None
    in_folder = not is_hub_name(location)
    if in_folder and (find_file(location, WEIGHTS) or find_file(location, INDEX)):
        return location
    remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the folder of its base"
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{location} is an adapter that names no base model. {remedy}.")
    # A relative path is from wherever it was trained, which is usually a folder above it.
    above = Path(location).absolute().parents if in_folder and storage.is_local(location) else ()
    # A run that started from an adapter keeps the merged base inside its own adapter folder.
    inside = [storage.join(location, "base")] if name.endswith("/adapter/base") else []
    if "/bases/" in name and location.endswith("/adapter"):  # A run's copy of RUN@STEP moves with the run.
        inside.append(f"{location.removesuffix('/adapter')}/bases/{name.rpartition('/')[2]}")
    for folder in (*inside, storage.absolute(name), *(str(parent / name) for parent in above)):
        if any(storage.exists(storage.join(folder, one)) for one in ("config.json", ADAPTER_CONFIG)):
            return folder
    if not storage.is_local(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{location} is an adapter for {name}, where there is no model. {remedy}.")
    if config.get("revision") not in (None, "main"):
        raise UserError(
            f"{location} is an adapter for the revision {config['revision']} of {name}. Download that. {remedy}."
        )
    return name


@functools.cache
def _download(repository: str, name: str) -> str | None:
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(repository, name), str | None):  # Known not to exist.
            return None
        return hub.hf_hub_download(repository, name)
    except Exception:  # Loading the model names the cause.
        return None
