"""A model and its tokenizer as a folder that transformers loads without rayapp."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from rayapp import storage

_FILE_SIZE = "5GB"


def export(model: Any, weights: Iterator[tuple[list[str], Tensor]], tokenizer_uri: str, uri: str) -> None:
    """`weights` gives each whole weight in turn, with its names."""
    sharded = type(model.get_input_embeddings().weight.data) is not Tensor
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        state: dict[str, Tensor] = {}
        for number, (names, weight) in enumerate(weights):
            if sharded:
                weight = _moved_to_disk(weight, Path(folder, "gathered", str(number)))
            state |= dict.fromkeys(names, weight)
        model.save_pretrained(folder, state_dict=state, max_shard_size=_FILE_SIZE)
        for name in storage.list_names(tokenizer_uri):
            if not name.startswith("."):
                Path(folder, name).write_bytes(storage.read_bytes(storage.join(tokenizer_uri, name)))
        storage.upload_folder(folder, uri)


def _moved_to_disk(weight: Tensor, path: Path) -> Tensor:
    """Mapped from a file, as a sharded model may be larger than this worker's memory."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(safetensors.torch.save({"weight": weight.cpu().contiguous()}))
    return safetensors.torch.load_file(path)["weight"]
