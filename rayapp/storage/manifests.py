"""The sizes and checksums of a model's files, kept in its folder. See docs/storage.md."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from rayapp.errors import Damaged
from rayapp.storage.checked_json import parsing, read_checked_json, write_checked_json
from rayapp.storage.faults import retrying
from rayapp.storage.files import exists, file_size, open_file, read_bytes
from rayapp.storage.paths import absolute, is_local, join

MANIFEST = "rayapp_checksums.json"
FORMAT = 2
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")
"""In formats that rayapp never loads."""
_EDITABLE = (".json", ".jinja", ".py", ".txt", ".yaml")
_SMALL_BYTES = 256 << 10


def write_manifest(folder: str | Path) -> None:
    """List all files of a finished local folder but its model card."""
    found = (file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file())
    _write(str(folder), [name for name in found if name not in (MANIFEST, "README.md")], {})


def add_to_manifest(folder: str, *names: str) -> None:
    """Add files to the manifest of a folder that is written bit by bit."""
    others = {}
    with suppress(FileNotFoundError, Damaged, KeyError):
        others = read_checked_json(join(folder, MANIFEST), FORMAT)["files"]
    _write(folder, names, others)


def _write(folder: str, names: Iterable[str], others: dict[str, Any]) -> None:
    uris = {name: join(folder, name) for name in sorted(names)}
    with ThreadPoolExecutor(8) as pool:
        checksums = dict(zip(uris, pool.map(file_checksum, uris.values()), strict=True))
    files: dict[str, dict[str, Any]] = {
        name: {"size": file_size(uri), "xxh3_128": checksums[name]} for name, uri in uris.items()
    }
    for name, entry in files.items():
        if entry["size"] <= _SMALL_BYTES:
            entry |= _for_telling_edits(uris[name])
    write_checked_json(join(folder, MANIFEST), {"format": FORMAT, "files": others | files}, indent=2)


def _for_telling_edits(uri: str) -> dict[str, Any]:
    """A template's text, or a JSON file's checksum with its keys sorted, as `save_pretrained` writes them."""
    with suppress(ValueError, RecursionError):
        if uri.endswith(".jinja"):
            return {"text": read_bytes(uri).decode()}
        if uri.endswith(".json"):
            content = json.dumps(json.loads(read_bytes(uri)), sort_keys=True)
            return {"sorted_xxh3_128": xxhash.xxh3_128_hexdigest(content.encode())}
    return {}


def check_folder(folder: str, weights: bool = True) -> list[str]:
    """Raises Damaged unless the files are as the manifest says, if there is one. Returns those that were edited.

    Without `weights`, their files are not looked at.
    """
    manifest = join(folder, MANIFEST)
    if not exists(manifest):
        return []
    remedy = f"Restore the folder or make it again. To use it as it is, delete its {MANIFEST}."
    with parsing(manifest, remedy):
        files = read_checked_json(manifest, FORMAT, remedy)["files"]

    def is_edited(name: str) -> bool:
        uri, size = join(folder, name), files[name]["size"]
        if not exists(uri):
            raise Damaged(uri, "", remedy)
        if (found := file_size(uri)) == size:
            if file_checksum(uri) != files[name]["xxh3_128"] and not _is_reordered(uri, files[name]):
                raise Damaged(uri, "it fails its checksum", remedy)
        elif not _looks_edited(uri, found > size, files[name].get("text")):
            raise Damaged(uri, f"it has {found:,} bytes, and had {size:,}", remedy)
        elif file_checksum(uri) in (file_checksum(manifest), *(one["xxh3_128"] for one in files.values())):
            raise Damaged(uri, "it is a copy of another file in the folder", remedy)
        return found != size

    names = [name for name in files if is_read(name, weights)]
    with ThreadPoolExecutor(8) as pool:
        return [name for name, edited in zip(names, pool.map(is_edited, names), strict=True) if edited]


def is_read(name: str, weights: bool) -> bool:
    return not name.endswith(_OTHER_WEIGHTS) and (weights or not name.endswith(".safetensors"))


def _is_reordered(uri: str, entry: dict[str, Any]) -> bool:
    stated = entry.get("sorted_xxh3_128")
    return bool(stated) and stated == _for_telling_edits(uri).get("sorted_xxh3_128")


def _looks_edited(uri: str, longer: bool, template: str | None) -> bool:
    """Whether a change in a file's size is a user's edit. Damage keeps the size, or cuts the file off, or leaves no text."""
    if not uri.endswith(_EDITABLE):
        return False
    try:
        text = read_bytes(uri).decode()
        if uri.endswith(".json"):
            return isinstance(content := json.loads(text), dict) and bool(content)
    except (ValueError, RecursionError):
        return False
    return "\0" not in text and (longer if template is None else _is_edit_of(template.strip(), text.strip()))


def _is_edit_of(template: str, text: str) -> bool:
    """False if the template was cut off, repeated, or followed or replaced by something that is no template."""
    if text.startswith(template):
        added = text.removeprefix(template).strip()
        return not added or ("{" in added and added != template)
    return "messages" in text and not template.startswith(text)


def file_checksum(uri: str) -> str:
    """A large local file is read once in a process, however many loaders ask for it."""
    if is_local(uri) and (stat := os.stat(absolute(uri))).st_size > 1 << 24:
        return _remembered_checksum(absolute(uri), stat.st_ino, stat.st_ctime_ns)
    return _checksum(uri)


@functools.lru_cache(maxsize=4096)
def _remembered_checksum(path: str, *version: int) -> str:
    return _checksum(path)


@retrying
def _checksum(uri: str) -> str:
    with open_file(uri) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
