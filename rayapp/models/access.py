"""What can be known of a pretrained model without torch and without downloading its weights."""

from typing import Any

from rayapp import storage
from rayapp.data.tokenizer import explain_load_failure
from rayapp.errors import UserError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def require_weights(name: str) -> None:
    in_folder = not storage.is_local(name) or storage.exists(name)
    if not any(
        storage.exists(storage.join(name, file)) if in_folder else _on_hub(name, file)
        for file in (WEIGHTS, INDEX)
    ):
        raise UserError(f"{name} has no .safetensors weights. Other formats are pickles, which can run code.")


def stored_config(name: str) -> dict[str, Any]:
    """Of a hub model, only if it is in this machine's cache. Otherwise empty."""
    path: Any = storage.join(name, "config.json")
    if storage.is_local(name) and not storage.exists(name):
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, "config.json")
    return storage.read_json(path) if isinstance(path, str) and storage.exists(path) else {}


def _on_hub(name: str, file: str) -> bool:
    """Asks the hub itself: this machine's cache says nothing of what another node may download."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file))
    except hub.errors.GatedRepoError as error:
        raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None
    except hub.errors.RemoteEntryNotFoundError:
        return False
    except Exception:  # Offline, every node's cache may still hold it.
        return True
    return True
