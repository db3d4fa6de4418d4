"""Reads a stored model's metadata, without torch and without downloading its weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rayapp import storage
from rayapp.data.adapter_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    adapter_config,
    find_file,
    full_model_location,
    is_hub_name,
)
from rayapp.data.tokenize.tokenizer import explain_load_failure
from rayapp.errors import UserError

_MAX_HEADER_BYTES = 100 << 20  # The limit of safetensors itself.


def cannot_load(name: str, error: Exception) -> UserError:
    return UserError(f"Cannot load the model {name}: {explain_load_failure(error)}")


def require_weights(name: str) -> None:
    name = full_model_location(name)
    if not any(
        _exists_on_hub(name, file) if is_hub_name(name) else find_file(name, file)
        for file in (WEIGHTS, INDEX)
    ):
        raise UserError(f"{name} has no .safetensors weights. Other formats are pickles, which can run code.")


def adapter_shapes(name: str) -> dict[str, list[int]]:
    settings = adapter_config(name) or {}
    kind = "layer_replication" if settings.get("layer_replication") else str(settings.get("peft_type"))
    if kind == "layer_replication" or ("TUNING" in kind and kind != "LN_TUNING"):
        raise UserError(f"{name} is a {kind} adapter, which cannot be merged into a model's weights.")
    if not (uri := find_file(name, ADAPTER_WEIGHTS)):
        raise UserError(
            f"{name} has an {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS}. Other formats are pickles, which can run code."
        )
    return {key: entry["shape"] for key, entry in stored_header(uri).items()}


def stored_header(uri: str) -> dict[str, dict[str, Any]]:
    """The shape and dtype of each tensor of a safetensors file."""
    size = int.from_bytes(storage.read_bytes(uri, 0, 8), "little")
    try:
        header = json.loads(storage.read_bytes(uri, 8, 8 + size) if size <= _MAX_HEADER_BYTES else b"")
        return {
            key: {part: entry[part] for part in ("shape", "dtype")}
            for key, entry in header.items()
            if key != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{uri} is damaged: it does not begin as a safetensors file does.") from None


def stored_headers(files: Iterable[str | Path]) -> dict[str, dict[str, Any]]:
    return {key: entry for file in files for key, entry in stored_header(str(file)).items()}


def stored_config(name: str) -> dict[str, Any]:
    """The content of config.json. Empty for a hub model that is not in this machine's cache."""
    name = full_model_location(name)
    path: Any = storage.join(name, "config.json")
    if is_hub_name(name):
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, "config.json")
    return storage.read_json(path) if isinstance(path, str) and storage.exists(path) else {}


def _exists_on_hub(name: str, file: str) -> bool:
    """Asks the hub itself: this machine's cache says nothing of what another node may download."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file))
    except hub.errors.GatedRepoError as error:
        raise cannot_load(name, error) from None
    except hub.errors.RemoteEntryNotFoundError:
        return False
    except Exception:  # Offline, every node's cache may still hold it.
        return True
    return True


def layer_configs(config: Any) -> list[Any]:
    """One config, or one for each layer if they differ. Gemma 4's own config then raises on those keys."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text]
