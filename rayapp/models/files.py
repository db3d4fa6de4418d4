"""Reads and writes a model's safetensors files and generation config."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import cached_file

from rayapp import storage
from rayapp.data.adapter_folders import INDEX, WEIGHTS, base_of, find_file
from rayapp.errors import UserError, brief
from rayapp.models.key_mapping import map_keys
from rayapp.models.metadata import cannot_load, require_weights, stored_header, stored_headers

GENERATION_CONFIG = "generation_config.json"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def weight_files(location: str) -> list[Path]:
    """The local paths of the safetensors files, which are downloaded if necessary."""
    require_weights(location)
    folder = storage.local_copy(location)
    try:
        if whole := cached_file(folder, WEIGHTS, _raise_exceptions_for_missing_entries=False):
            return [Path(whole)]
        names = set(json.loads(Path(cached_file(folder, INDEX)).read_bytes())["weight_map"].values())
        return [Path(cached_file(folder, Path(name).name)) for name in sorted(names)]
    except (OSError, ValueError, KeyError) as error:
        raise cannot_load(location, error) from None


def stored_keys(location: str) -> list[str]:
    """The stored weights' names. Empty if the files are missing or damaged, since a resumed run needs none."""
    with suppress(UserError):
        if whole := find_file(location, WEIGHTS):
            return list(stored_header(whole))
        if index := find_file(location, INDEX):
            return list(storage.read_json(index)["weight_map"])
    return []


def stored_types(model: Any, location: str) -> dict[str, torch.dtype]:
    """The stored dtype of each floating-point weight, by its name in the model."""
    header = stored_headers(weight_files(location))
    return {
        name: _FLOATS[header[key]["dtype"]]
        for key, destination in map_keys(model, header).items()
        for name in destination.names
        if header[key]["dtype"] in _FLOATS
    }


def generation_settings(location: str) -> dict[str, Any]:
    """The content of generation_config.json, or else of the base's. Empty if there is none."""
    if uri := find_file(location, GENERATION_CONFIG):
        return storage.read_json(uri)
    base = base_of(location)
    return generation_settings(base) if base and base != location else {}


def read_tensors(files: Iterable[Path], keys: set[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                wanted = (key for key in file.offset_keys() if keys is None or key in keys)
                yield from ((key, file.get_tensor(key)) for key in wanted)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {brief(error)}.") from None


def write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int) -> None:
    """Writes files of about `file_bytes`, holding only one file's tensors in memory."""
    held: dict[str, Tensor] = {}
    written: list[list[str]] = []
    total = held_bytes = 0

    def flush() -> None:
        save_tensors(held, folder / str(len(written)))
        written.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and held_bytes + tensor.nbytes > file_bytes:
            flush()
            held_bytes = 0
        held[key], total, held_bytes = tensor, total + tensor.nbytes, held_bytes + tensor.nbytes
    flush()
    count = len(written)
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = WEIGHTS if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # It passes on the system's error as text.
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) if code else error from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # It makes files that only their owner can read.


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
