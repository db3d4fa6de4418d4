"""A peft adapter's folder or hub name stands for a model: its base with the adapter merged in."""

import functools
from pathlib import Path
from typing import Any

from rayapp import storage
from rayapp.errors import UserError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DEEPEST_CHAIN = 8


def file_of(location: str, name: str) -> str | None:
    """The path or URI of a file in a folder. One on the hub is downloaded."""
    if storage.is_local(location) and not storage.exists(location):
        return _from_hub(location, name)
    return uri if storage.exists(uri := storage.join(location, name)) else None


def adapter_config(location: str) -> dict[str, Any] | None:
    """None for a model that is no adapter."""
    uri = file_of(location, ADAPTER_CONFIG)
    return storage.read_json(uri) if uri else None


def bases_of(location: str) -> list[str]:
    """What an adapter applies to, and so on if that is another. A folder that holds both is its own base."""
    bases: list[str] = []
    while base := _stated_base(location):
        bases.append(base)
        if base == location:
            break
        if len(bases) > _DEEPEST_CHAIN:
            raise UserError(f"The adapter {location} leads to no model: its bases are adapters without end.")
        location = base
    return bases


def base_of(location: str) -> str | None:
    return next(iter(bases_of(location)), None)


def whole_model(location: str) -> str:
    """The place that has the config and all the weights."""
    return [location, *bases_of(location)][-1]


def tokenizer_location(location: str) -> str:
    """Many adapters are saved without one."""
    base = base_of(location)
    if base in (None, location) or file_of(location, "tokenizer_config.json"):
        return location
    return tokenizer_location(str(base))


def _stated_base(location: str) -> str | None:
    if (config := adapter_config(location)) is None:
        return None
    in_folder = not storage.is_local(location) or storage.exists(location)
    if in_folder and any(
        file_of(location, one) for one in ("model.safetensors", "model.safetensors.index.json")
    ):
        return location
    remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the folder of its base"
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{location} is an adapter that names no base model. {remedy}.")
    # A relative path is from wherever it was trained, which is usually a folder above it.
    above = Path(location).absolute().parents if in_folder and storage.is_local(location) else ()
    inside = (
        [storage.join(location, "base")] if name.endswith("/adapter/base") else []
    )  # As rayapp writes it.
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
def _from_hub(repository: str, name: str) -> str | None:
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(repository, name), str | None):  # Known not to exist.
            return None
        return hub.hf_hub_download(repository, name)
    except Exception:  # Loading the model names the cause.
        return None
