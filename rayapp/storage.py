"""Local paths and URIs behind one set of functions, through fsspec."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import xxhash

from rayapp.errors import UserError, brief

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}


def is_local(uri: str) -> bool:
    return "://" not in uri or uri.startswith("file://")


def absolute(uri: str) -> str:
    """The same place, named so that a process with another working folder finds it."""
    return os.path.abspath(os.path.expanduser(uri.removeprefix("file://"))) if is_local(uri) else uri


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def lasting(uri: str) -> str:
    """Like `absolute`, but never inside a Ray job's working folder, which is deleted with the job."""
    if in_ray_job() and is_local(uri):
        uri = os.path.join("~/rayapp-jobs", os.path.expanduser(uri.removeprefix("file://")))
    return absolute(uri)


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def filesystem(uri: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if is_local(uri):
        return fsspec.filesystem("file"), absolute(uri)
    try:
        return fsspec.url_to_fs(uri)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(uri.partition("://")[0])
        remedy = f"install rayapp with its [{extra}] extra" if extra else brief(error)
        raise UserError(f"Cannot open {uri}: {remedy}.") from None


def exists(uri: str) -> bool:
    fs, path = filesystem(uri)
    fs.invalidate_cache(path)
    return bool(fs.exists(path))


def list_names(folder: str) -> list[str]:
    """Sorted names directly inside a folder, which need not exist."""
    if not exists(folder):
        return []
    fs, path = filesystem(folder)
    return sorted(entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False))


def remove(uri: str) -> None:
    if exists(uri):
        fs, path = filesystem(uri)
        fs.rm_file(path)


def open_file(uri: str) -> IO[bytes]:
    fs, path = filesystem(uri)
    return fs.open(path, "rb")


def read_bytes(uri: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a slice of it; negative positions count from the end."""
    fs, path = filesystem(uri)
    return fs.cat_file(path, start=start, end=end)


def read_ranges(folder: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Many (file name, start, end) slices at once, concurrently where the store allows it."""
    if not ranges:
        return []
    fs, path = filesystem(folder)
    names, starts, ends = zip(*ranges, strict=True)
    return fs.cat_ranges([join(path, name) for name in names], list(starts), list(ends), on_error="raise")


def read_json(uri: str, *, newest_format: int | None = None) -> Any:
    try:
        content = json.loads(read_bytes(uri))
    except ValueError as error:
        raise UserError(f"{uri} is damaged: {brief(error)}.") from None
    if newest_format is not None:
        require_format(content["format"], newest_format, uri)
    return content


def require_format(found: int, newest: int, uri: str) -> None:
    if found > newest:
        raise UserError(f"{uri} has format {found}, and this rayapp reads up to {newest}. Upgrade rayapp.")


@contextmanager
def atomic_writer(uri: str) -> Iterator[IO[bytes]]:
    """A file that appears whole, or not at all."""
    fs, path = filesystem(uri)
    if not is_local(uri):
        upload = fs.open(path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(uri: str, content: bytes) -> None:
    with atomic_writer(uri) as file:
        file.write(content)


def write_json(uri: str, content: Any, *, indent: int | None = None) -> None:
    write_bytes(uri, json.dumps(content, indent=indent).encode() + b"\n")


def upload_folder(local_folder: str, uri: str) -> None:
    """Copy the files directly inside a folder, each atomically."""
    for file in sorted(Path(local_folder).iterdir()):
        if file.is_file():
            with file.open("rb") as source, atomic_writer(join(uri, file.name)) as target:
                while block := source.read(1 << 23):
                    target.write(block)


@contextmanager
def local_folder(uri: str) -> Iterator[str]:
    """For libraries that read only local folders. Local paths and hub names pass through."""
    if is_local(uri):
        yield uri
        return
    fs, path = filesystem(uri)
    with tempfile.TemporaryDirectory(prefix="rayapp-") as copy:
        fs.get(f"{path.rstrip('/')}/", copy, recursive=True)
        yield copy


def digest(*parts: Any) -> str:
    """A stable name for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
