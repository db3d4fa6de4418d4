"""A folder that a user asked for: it appears whole, and replaces nothing unasked."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rayapp.errors import UserError
from rayapp.storage.faults import is_full
from rayapp.storage.files import exists, list_names, remove, remove_folder
from rayapp.storage.folders import MARKERS, upload_folder
from rayapp.storage.manifests import MANIFEST, write_manifest
from rayapp.storage.paths import filesystem, is_local, join


def require_free(uri: str, overwrite: bool, inputs: Sequence[str] = ()) -> None:
    if not exists(uri):
        return
    fs, path = filesystem(uri)
    if fs.isfile(path):
        raise UserError(f"{uri} is a file, and the output is a folder.")
    for needed in (*inputs, os.getcwd()):
        if _resolved(needed).startswith(_resolved(uri)):
            raise UserError(f"Writing {uri} would replace {needed}. Choose another folder.")
    if not (names := list_names(uri)):
        return
    if not overwrite:
        raise UserError(f"{uri} exists. Choose another folder, or give --overwrite.")
    if {"MLmodel", MANIFEST}.isdisjoint(names) and not (
        "config.json" in names and any(".safetensors" in one for one in names)
    ):
        raise UserError(f"{uri} is no model's folder, so it is not overwritten. Choose another.")


@contextmanager
def model_folder(uri: str, overwrite: bool) -> Iterator[Path]:
    """A local folder to fill. If that succeeds, it gets a manifest and becomes `uri`."""
    if not is_local(uri):
        with (
            tempfile.TemporaryDirectory(prefix="rayapp-") as folder,
            _naming_full_disk(tempfile.gettempdir()),
        ):
            yield Path(folder)
            write_manifest(folder)
            require_free(uri, overwrite)
            _upload(Path(folder), uri)
        return
    target = Path(uri).resolve()
    partial, old = (
        target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{end}") for end in ("partial", "old")
    )
    partial.mkdir(parents=True)
    try:
        with _naming_full_disk(uri):
            yield partial
            write_manifest(partial)
        require_free(uri, overwrite)  # Something may have come meanwhile.
        if target.exists():
            target.rename(old)
        partial.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _naming_full_disk(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_full(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), place) from error
        raise


def _resolved(uri: str) -> str:
    return join(os.path.realpath(uri) if is_local(uri) else uri, "")


def _upload(folder: Path, uri: str) -> None:
    for marker in MARKERS:
        remove(join(uri, marker))
    remove_folder(uri)
    try:
        upload_folder(folder, uri)
    except BaseException:
        remove_folder(uri)
        raise
