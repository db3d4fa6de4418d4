"""Reading, writing and listing files."""

import bisect
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsspec.utils import merge_offset_ranges

from rayapp.errors import Damaged, UserError, brief
from rayapp.storage.faults import enable_retries, retrying
from rayapp.storage.paths import absolute, filesystem, is_local, join, lasting

# A request to an object store takes about as long as receiving this much more.
REQUEST_COST_BYTES = 256 << 10
_MERGED_BYTES = 16 << 20
VERSION_KEYS = ("ETag", "etag", "blob_id", "created", "mtime")
"""What the stores call the parts of a file's information that change when it is replaced."""


@retrying
def exists(uri: str) -> bool:
    fs, path = filesystem(uri)
    fs.invalidate_cache(path)
    try:
        fs.info(path)  # `fs.exists` would take an outage for absence.
        found = True
    except (FileNotFoundError, NotADirectoryError):
        found = False
    if not is_local(uri):
        enable_retries()
    return found


def find(name: str) -> str | None:
    """Where a path that the user gave exists: as it stands, or where a Ray job stores its outputs."""
    return next(filter(exists, (place(name).rstrip("/") for place in (absolute, lasting))), None)


@retrying
def entries(folder: str, detail: bool) -> list[Any]:
    fs, path = filesystem(folder)
    fs.invalidate_cache(path)
    try:
        return fs.ls(path, detail=detail)
    except FileNotFoundError:
        return []
    finally:
        fs.invalidate_cache(path)  # A remembered listing would hide what other processes write.


def list_names(folder: str) -> list[str]:
    """Sorted names directly inside a folder, which need not exist."""
    return sorted(map(_last_part, entries(folder, detail=False)))


def file_size(uri: str) -> int:
    return file_info(uri)["size"]


@retrying
def file_info(uri: str) -> dict[str, Any]:
    fs, path = filesystem(uri)
    fs.invalidate_cache(path)
    return fs.info(path)


def file_sizes(folder: str) -> dict[str, int]:
    found = entries(folder, detail=True)
    return {_last_part(info["name"]): info["size"] for info in found if info["type"] != "directory"}


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


@retrying
def remove(uri: str) -> None:
    fs, path = filesystem(uri)
    with suppress(FileNotFoundError):
        fs.rm_file(path)


@retrying
def remove_folder(uri: str) -> None:
    fs, path = filesystem(uri)
    fs.invalidate_cache(path)
    # File by file where `rm` would take brackets in a folder's name for a pattern.
    if is_local(uri):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(fs.rm_file, fs.find(path)))
        with suppress(OSError):  # Some stores keep folders.
            fs.rm_file(f"{path}/")


@retrying
def open_file(uri: str) -> IO[bytes]:
    fs, path = filesystem(uri)
    return fs.open(path, "rb")


@retrying
def read_bytes(uri: str, start: int | None = None, end: int | None = None) -> bytes:
    """Read a file or a slice of it. Negative positions count from the end."""
    fs, path = filesystem(uri)
    return fs.cat_file(path, start=start, end=end)


def read_ranges(folder: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Read many (file name, start, end) slices, which are short if their file is. Near ones share a request."""
    if not ranges or is_local(folder):
        return _read_locally(absolute(folder), ranges)
    names, starts, ends = map(list, zip(*sorted(set(ranges)), strict=True))
    merged = sorted(
        zip(*merge_offset_ranges(names, starts, ends, REQUEST_COST_BYTES, _MERGED_BYTES), strict=True)
    )
    blocks = _request(folder, merged)

    def cut(name: str, start: int, end: int) -> bytes:
        index = bisect.bisect_right(merged, (name, start), key=lambda block: block[:2]) - 1
        return blocks[index][start - merged[index][1] : end - merged[index][1]]

    return [cut(*one) for one in ranges]


@retrying
def _read_locally(folder: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """fsspec opens a file for each range, and a step of short sentences has tens of thousands."""
    contents = []
    for name, same in itertools.groupby(ranges, lambda one: one[0]):
        with open(join(folder, name), "rb", buffering=1024) as file:
            for _, start, end in same:
                file.seek(start)
                contents.append(file.read(end - start))
    return contents


@retrying
def _request(folder: str, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    fs, path = filesystem(folder)
    names, starts, ends = zip(*ranges, strict=True)
    answers = fs.cat_ranges([join(path, name) for name in names], list(starts), list(ends), on_error="return")
    for name, start, answer in zip(names, starts, answers, strict=True):
        # A store refuses a range that begins past the end.
        if isinstance(answer, Exception) and start < fs.size(join(path, name)):
            raise answer
    return [b"" if isinstance(answer, Exception) else answer for answer in answers]


def read_json(uri: str) -> Any:
    try:
        return json.loads(read_bytes(uri))
    except (ValueError, RecursionError) as error:
        raise Damaged(uri, brief(error)) from None


def require_format(found: int, newest: int, uri: str) -> None:
    if found > newest:
        raise UserError(f"{uri} has format {found}, and this rayapp reads up to {newest}. Upgrade rayapp.")


@contextmanager
def atomic_writer(uri: str) -> Iterator[IO[bytes]]:
    """Open a file that appears whole or not at all."""
    fs, path = filesystem(uri)
    if not is_local(uri):
        upload = fs.open(path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            with suppress(Exception):  # The first error is the one to report.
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
    except OSError as error:
        if error.errno and not error.filename:  # A full disk's message would not say which.
            error.filename = path
        raise
    finally:
        partial.unlink(missing_ok=True)


@retrying
def write_bytes(uri: str, content: bytes) -> None:
    if is_local(uri):
        with atomic_writer(uri) as file:
            file.write(content)
    else:
        fs, path = filesystem(uri)
        fs.pipe_file(path, content)


def write_json(uri: str, content: Any, *, indent: int | None = None) -> None:
    write_bytes(uri, json.dumps(content, indent=indent).encode() + b"\n")


@retrying
def create(uri: str, content: bytes) -> bool:
    """Writes a file unless it exists. Of several processes that try at once, one gets True."""
    fs, path = filesystem(uri)
    try:
        if is_local(uri):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "xb") as file:
                file.write(content)
        else:
            fs.pipe_file(path, content, mode="create")
    except FileExistsError:
        pass
    except OSError as error:  # s3fs passes a refused condition on as an invalid argument.
        if not re.search("PreconditionFailed|ConditionalRequestConflict", str(error.__cause__)):
            raise
    else:
        return True
    with suppress(FileNotFoundError):
        return read_bytes(uri) == content  # Our own, if the answer to an earlier try was lost.
    return False
