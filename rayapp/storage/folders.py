"""Copying a folder's files to a store, and from it."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from rayapp.errors import Damaged
from rayapp.storage.faults import retrying
from rayapp.storage.files import VERSION_KEYS, atomic_writer, entries, open_file, remove_folder
from rayapp.storage.manifests import MANIFEST, check_folder, is_read, write_manifest
from rayapp.storage.paths import cache_folder, digest, filesystem, is_local, join

# Loaders look for one of these, so in a store it is written last and removed first.
MARKERS = ("config.json", "MLmodel")
_BLOCK_BYTES = 8 << 20
_COPIES_AT_ONCE = 32


def upload_folder(local_folder: str | Path, uri: str) -> None:
    """Copy each file atomically: a manifest first and the markers last, so that a part never passes for the whole."""
    files = (file for file in Path(local_folder).rglob("*") if file.is_file())
    names = [file.relative_to(local_folder).as_posix() for file in files]
    for name in sorted(names, key=lambda name: (name != MANIFEST, name in MARKERS, name)):
        copy_file(os.path.join(local_folder, name), join(uri, name))


def upload_model(local_folder: str, uri: str) -> None:
    write_manifest(local_folder)
    upload_folder(local_folder, uri)


def download_folder(uri: str, target: Path) -> None:
    fs, path = filesystem(uri)
    for file in retrying(fs.find)(path):
        inner = file[len(path.rstrip("/")) + 1 :]
        copy_file(join(uri, inner), str(target / inner))


def local_copy(uri: str, weights: bool = True) -> str:
    """Download a model's folder for libraries that read only local ones. Local paths and hub names pass through.

    It is kept in the user's cache, so that a node's workers download each file once between them.
    A folder with a manifest is checked against it.
    """
    if is_local(uri):
        check_folder(uri, weights)
        return uri
    found = {
        info["name"].rpartition("/")[2]: info for info in entries(uri, detail=True) if info["type"] == "file"
    }
    if MANIFEST in found:  # It may list files in folders.
        fs, path = filesystem(uri)
        inside = retrying(fs.find)(path, detail=True)
        found = {name.removeprefix(join(path, "")): info for name, info in inside.items()}
    files = {
        name: [info["size"], *(str(info.get(key)) for key in VERSION_KEYS)] for name, info in found.items()
    }
    names = [name for name in files if is_read(name, weights)]
    copy, fetched_again = cached_files(uri, names, files), set()
    while True:
        try:
            check_folder(copy, weights)
            return copy
        except Damaged as error:  # Perhaps only the copy is.
            if error.uri in fetched_again:
                raise Damaged(error.uri.replace(copy, uri.rstrip("/")), error.cause, error.remedy) from None
            fetched_again.add(error.uri)
            Path(error.uri).unlink(missing_ok=True)
            cached_files(uri, names, files)


def cached_files(uri: str, names: Iterable[str], version: object = None) -> str:
    """Download a model's files to this node, once for each `version`, and return their folder."""
    from filelock import FileLock

    copy = Path(cache_folder(), digest(uri, version))
    copy.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        for name in names:
            if not (copy / name).exists():
                copy_file(join(uri, name), str(copy / name))
    return str(copy)


def move_folder(source: str, target: str) -> None:
    """Move a folder within one store, replacing the target."""
    remove_folder(target)
    if is_local(source):
        os.rename(filesystem(source)[1], filesystem(target)[1])
    else:
        clone_folder(source, target)
        remove_folder(source)


def clone_folder(source: str, target: str) -> None:
    """Copy a folder without reading it: by hard links, or within a store. Raises OSError if that cannot be done."""
    (fs, path), (other_fs, new_path) = filesystem(source), filesystem(target)
    if fs.protocol != other_fs.protocol:
        raise OSError(f"{source} and {target} are in different stores")
    if is_local(source):
        shutil.copytree(path, new_path, copy_function=os.link)
        return
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        files = retrying(fs.find)(path)
        list(pool.map(retrying(fs.cp_file), files, [new_path + file.removeprefix(path) for file in files]))


def copy_file(source: str, target: str) -> None:
    concatenate([source], target)


@retrying
def concatenate(sources: Sequence[str], target: str) -> None:
    with atomic_writer(target) as writer:
        for source in sources:
            with open_file(source) as reader:
                shutil.copyfileobj(reader, writer, _BLOCK_BYTES)


@contextmanager
def scratch_folder(inside: str) -> Iterator[str]:
    """A temporary folder beside an output, so that every node that can write the output can reach it."""
    uri = join(inside, f".rayapp-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield uri
    finally:
        remove_folder(uri)
