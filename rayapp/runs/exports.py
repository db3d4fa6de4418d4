"""Whether the model folders of a finished run are as it wrote them."""

import json

from rayapp import storage
from rayapp.errors import Damaged

_WEIGHTS = ".safetensors"
_MAX_HEADER_BYTES = 100 << 20


def check_export(folder: str) -> list[str]:
    """Raises Damaged. Returns the files that were edited. Without a manifest, only their form is checked."""
    if storage.exists(storage.join(folder, storage.MANIFEST)):
        return storage.check_folder(folder)
    if not (sizes := storage.file_sizes(folder)):
        raise Damaged(folder, "")
    described = {
        name: storage.read_json(storage.join(folder, name)) for name in sizes if name.endswith(".json")
    }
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
        if name.endswith(_WEIGHTS) and not (sizes[name] and _stated_size(uri) == sizes[name]):
            raise Damaged(uri, "it is not as long as its header says")
    return []


def _stated_size(uri: str) -> int:
    with storage.parsing(uri):
        length = min(int.from_bytes(storage.read_bytes(uri, 0, 8), "little"), _MAX_HEADER_BYTES)
        header = json.loads(storage.read_bytes(uri, 0, 8 + length)[8:])
        return (
            8 + length + max(one["data_offsets"][1] for key, one in header.items() if key != "__metadata__")
        )
