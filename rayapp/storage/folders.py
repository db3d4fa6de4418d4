"""Copying a folder's files to a store, and from it."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rayapp.storage.faults import patient
from rayapp.storage.files import atomic_writer, entries, open_file, remove_folder
from rayapp.storage.paths import digest, filesystem, is_local, join

_BLOCK_BYTES = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "blob_id", "created", "mtime")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")


def upload_folder(local_folder: str, uri: str) -> None:
    """Copy the files directly inside a folder, each atomically."""
    for file in sorted(Path(local_folder).iterdir()):
        if file.is_file():
            copy_file(str(file), join(uri, file.name))


def download_folder(uri: str, target: Path) -> None:
    """With the folders inside it."""
    fs, path = filesystem(uri)
    for file in patient(fs.find)(path):
        inner = file[len(path.rstrip("/")) + 1 :]
        copy_file(join(uri, inner), str(target / inner))


def local_copy(uri: str, weights: bool = True) -> str:
    """A model's folder for libraries that read only local ones. Local paths and hub names pass through.

    It is kept in the user's cache, so that a node's workers download each file once between them.
    """
    if is_local(uri):
        return uri
    files = {
        info["name"].rpartition("/")[2]: [info["size"], *(str(info.get(key)) for key in _VERSION_KEYS)]
        for info in entries(uri, detail=True)
        if info["type"] == "file"
    }
    unwanted = _OTHER_WEIGHTS if weights else (*_OTHER_WEIGHTS, ".safetensors")
    return cached_files(uri, [name for name in files if not name.endswith(unwanted)], files)


def cached_files(uri: str, names: Iterable[str], version: object = None) -> str:
    """A folder of this node with those files of a store, which stay the same for a `version`."""
    from filelock import FileLock

    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    copy = Path(cache, "rayapp", digest(uri, version))
    copy.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        for name in names:
            if not (copy / name).exists():
                copy_file(join(uri, name), str(copy / name))
    return str(copy)


def copy_file(source: str, target: str) -> None:
    concatenate([source], target)


@patient
def concatenate(sources: Sequence[str], target: str) -> None:
    with atomic_writer(target) as writer:
        for source in sources:
            with open_file(source) as reader:
                shutil.copyfileobj(reader, writer, _BLOCK_BYTES)


@contextmanager
def scratch_folder(inside: str) -> Iterator[str]:
    """For the parts of an output, where every node that may write the output can write them."""
    uri = join(inside, f".rayapp-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield uri
    finally:
        remove_folder(uri)
