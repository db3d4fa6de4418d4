"""Whether the model folders of a finished run are as it wrote them."""

import json
import re

from rayapp import storage
from rayapp.errors import Damaged

_WEIGHTS = ".safetensors"
_MAX_HEADER_BYTES = 100 << 20
# Any other JSON file may be the user's own, and hold anything.
_SETTINGS = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens|model\.safetensors\.index)\.json"
)


def check_export(folder: str) -> list[str]:
    """Raises Damaged, or returns the files that were edited. Without a manifest, only their form is checked."""
    if storage.exists(storage.join(folder, storage.MANIFEST)):
        return storage.check_folder(folder)
    if not (sizes := storage.file_sizes(folder)):
        raise Damaged(folder, "")
    described = {
        name: storage.read_json(storage.join(folder, name)) for name in sizes if _SETTINGS.fullmatch(name)
    }
    for name, content in described.items():
        if not (
            isinstance(content, dict) and (content or name not in ("config.json", "tokenizer_config.json"))
        ):
            raise Damaged(storage.join(folder, name), "it does not hold what rayapp wrote")
    needed = ["config.json", "tokenizer_config.json", f"model{_WEIGHTS}"]
    if folder.endswith("/adapter"):
        needed = ["adapter_config.json", f"adapter_model{_WEIGHTS}"]
    elif index := described.get(f"model{_WEIGHTS}.index.json"):
        with storage.parsing(storage.join(folder, f"model{_WEIGHTS}.index.json")):
            needed[-1:] = set(index["weight_map"].values())
    for name in needed:
        uri = storage.join(folder, name)
        if name not in sizes:
            raise Damaged(uri, "")
        if name.endswith(_WEIGHTS):
            check_length(uri)
    return []


def check_length(weights: str) -> None:
    """Raises Damaged unless a safetensors file is as long as its header says."""
    if not storage.exists(weights):
        raise Damaged(weights, "")
    if not ((size := storage.file_size(weights)) and _stated_size(weights) == size):
        raise Damaged(weights, "it is not as long as its header says")


def _stated_size(uri: str) -> int:
    with storage.parsing(uri):
        length = min(int.from_bytes(storage.read_bytes(uri, 0, 8), "little"), _MAX_HEADER_BYTES)
        header = json.loads(storage.read_bytes(uri, 0, 8 + length)[8:])
        return (
            8 + length + max(one["data_offsets"][1] for key, one in header.items() if key != "__metadata__")
        )


def edited_message(folder: str, name: str) -> str:
    return f"{storage.join(folder, name)} has been edited since rayapp wrote it."
