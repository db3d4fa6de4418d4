"""Fingerprints of files' content. They never depend on a path or a time, since jobs copy files."""

import functools
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import xxhash

from rayapp import storage
from rayapp.data.read.files import CONTENT_TAGS, InputFile
from rayapp.data.read.pieces import Piece
from rayapp.errors import UserError, brief

FORMAT = 2
# A second write within one tick of the file system's clock leaves the same stamp.
_SETTLED_SECONDS = 2
_THREAD_WORTHY_BYTES = 1 << 20


def fingerprint_files(files: list[InputFile], cache_uri: str) -> list[str]:
    """One fingerprint a file. Local files are read only when they changed since the cache saw them."""
    try:
        cached = storage.read_checked_json(cache_uri, FORMAT)["fingerprints"]
    except (FileNotFoundError, UserError, KeyError):
        cached = {}
    started = time.time()
    unknown = [file for file in files if not file.content_tag and _cache_key(file) not in cached]
    with ThreadPoolExecutor(8) as pool:
        slow = [file for file in unknown if file.size >= _THREAD_WORTHY_BYTES or not file.stamp]
        hashed = dict(zip(slow, pool.map(_hash, slow), strict=True))
    hashed |= {file: _hash(file) for file in unknown if file not in hashed}

    fingerprints = [file.content_tag or hashed.get(file) or cached[_cache_key(file)] for file in files]
    if any(file.stamp for file in hashed):
        settled = {
            _cache_key(file): fingerprint
            for file, fingerprint in zip(files, fingerprints, strict=True)
            if file.stamp and (file not in hashed or os.stat(file.uri).st_ctime < started - _SETTLED_SECONDS)
        }
        storage.write_checked_json(cache_uri, {"format": FORMAT, "fingerprints": settled})
    return fingerprints


def fingerprint_file(file: InputFile) -> str:
    return file.content_tag or _hash(file)


@contextmanager
def unchanged(piece: Piece) -> Iterator[None]:
    """Raise if the piece's files change inside the block, whose result is stored under their fingerprints."""
    files = [span.file for span in piece.spans]
    before = [None if file.content_tag else _version(file) for file in files]
    try:
        yield
    except (UserError, OSError):  # A file that changes may also fail to parse.
        require_unchanged(files, piece.contents, before)
        raise
    require_unchanged(files, piece.contents, before)


def require_unchanged(
    files: Sequence[InputFile], fingerprints: Sequence[str], before: Sequence[str | None] = ()
) -> None:
    """`before` has each file's version from when its reading began."""
    for file, fingerprint, earlier in zip(files, fingerprints, before or [None] * len(files), strict=True):
        if not _is_unchanged(file, fingerprint, earlier):
            raise UserError(f"{file.name} changed while it was read. Run again when it is complete.")


def _is_unchanged(file: InputFile, fingerprint: str, before: str | None) -> bool:
    if file.content_tag:
        tags = [str(tag) for tag in map(_info(file).get, CONTENT_TAGS) if tag]
        return not tags or file.content_tag.endswith(tuple(tags))
    now = _version(file)
    if before not in (None, now):
        return False
    # Another node's copy of a job's folder has other times, and the same content.
    return bool(file.stamp and file.stamp.startswith(now)) or _hash_of_version(file, now) == fingerprint


def _version(file: InputFile) -> str:
    """A file's size and times, in the form that a local file's stamp begins with."""
    info = _info(file)
    return f"{info['size']}/{info.get('mtime')}/{info.get('created')}/"


@storage.retrying
def _info(file: InputFile) -> dict[str, object]:
    fs, path = storage.filesystem(file.uri)
    fs.invalidate_cache(path)
    try:
        return fs.info(path)
    except FileNotFoundError:
        raise UserError(f"{file.name} was removed while it was read.") from None


@functools.lru_cache(maxsize=64)
def _hash_of_version(file: InputFile, version: str) -> str:
    """Hash a large file once for all of its pieces."""
    return _hash(file)


def _cache_key(file: InputFile) -> str:
    return f"{file.uri}@{file.stamp}"


def _hash(file: InputFile) -> str:
    try:
        with storage.open_file(file.uri) as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {brief(error)}.") from None
