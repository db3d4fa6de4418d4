"""Which files a recipe's paths name, and what kind each is."""

import fnmatch
import glob
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from rayapp import storage
from rayapp.data.read import demo, file_types, mock
from rayapp.data.read.saved_datasets import TRAINING_SPLITS, VALIDATION_SPLITS, files_of_rows
from rayapp.errors import UserError, brief
from rayapp.recipe import Data, Source

_CLUTTER = {"__pycache__", "__MACOSX", "_SUCCESS", "Thumbs.db", "desktop.ini"}
_WEB = ("http://", "https://")
CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")


@dataclass(frozen=True, slots=True)
class InputFile:
    uri: str
    name: str
    """The path as the user would write it, for messages."""
    inner_path: str
    """The path below the folder that was searched, which is the same in every copy of that folder."""
    size: int
    format: str
    compression: str | None
    content_tag: str | None
    """A remote store's version of the content, such as an ETag."""
    stamp: str | None
    """Changes whenever a local file is written."""
    binary: bool = False
    """Whether its first bytes showed that it cannot be read."""


@dataclass(frozen=True)
class SourceFiles:
    train: list[InputFile]
    validation: list[InputFile]
    left_out: list[InputFile] = field(default_factory=list)
    """The files of a saved data set, such as its other splits, that no source reads."""

    @property
    def in_place(self) -> bool:
        return any(file.format == "megatron" for file in (*self.train, *self.validation))


def find_sources(data: Data, names: list[str], storage_root: str) -> dict[str, SourceFiles]:
    """The files of the named sources. No source trains on a file that any of them validates on."""

    left_out: dict[str, list[InputFile]] = {name: [] for name in names}

    def find(name: str, key: str) -> dict[str, InputFile]:
        found: dict[str, InputFile] = {}
        splits = TRAINING_SPLITS if key == "path" else VALIDATION_SPLITS
        for pattern in getattr(data.sources[name], key):
            matches, others = _match(pattern, data.sources[name], storage_root, splits)
            found |= _by_identity(matches, pattern, f"data.sources.{name}.{key}: ")
            left_out[name] += others
        return found

    validation = {name: find(name, "validation") for name in names}
    held_out = {same for files in validation.values() for same in files}
    sources = {}
    for name in names:
        train = [file for same, file in find(name, "path").items() if same not in held_out]
        if data.sources[name].path and not train:
            raise UserError(f"data.sources.{name}: every file in 'path' is also a validation file.")
        sources[name] = SourceFiles(train, list(validation[name].values()))
        read = train or sources[name].validation
        if not (sources[name].in_place or any(file.size for file in read)):
            raise UserError(f"data.sources.{name} is empty: {read[0].name} holds nothing.")
    if any(left_out.values()):
        used = held_out | {identity(file.uri) for files in sources.values() for file in files.train}
        for name, files in left_out.items():
            sources[name].left_out.extend(file for file in files if identity(file.uri) not in used)
    return sources


def find_files(patterns: Sequence[str], source: Source | None = None) -> list[InputFile]:
    """The files that paths name outside any recipe, where there are no demo corpora. `source` has `format` and `exclude`."""
    found: dict[str, InputFile] = {}
    for one in patterns:
        matches = [] if one.startswith(demo.PREFIX) else _match(one, source or Source(path=[one]), "", ())[0]
        found |= _by_identity(matches, one)
    return list(found.values())


def identity(name: str) -> str:
    """A key that is the same for every path that leads to a file."""
    return os.path.realpath(name) if storage.is_local(name) else name


def _by_identity(matches: list[InputFile], pattern: str, key: str = "") -> dict[str, InputFile]:
    if matches:
        return {identity(file.uri): file for file in matches}
    job = ", the job's copy of its working folder, without git-ignored files" if storage.in_ray_job() else ""
    relative = storage.is_local(pattern) and not os.path.isabs(pattern)
    raise UserError(f"{key}{pattern} matches no file{f' (looked in {os.getcwd()}{job})' * relative}.")


def _match(
    pattern: str, source: Source, storage_root: str, splits: Sequence[str]
) -> tuple[list[InputFile], list[InputFile]]:
    """The files to read, and those left out of saved data sets. `splits` are a DatasetDict's, by preference."""
    if pattern == mock.PATH:
        return [InputFile(pattern, pattern, pattern, 0, "megatron", None, None, None)], []
    location = demo.write_corpus(pattern, storage_root) if pattern.startswith(demo.PREFIX) else pattern
    fs, path = storage.filesystem(location)
    local = storage.is_local(location)
    try:
        entries = sorted(_walk(fs, path, source.exclude, storage_root), key=lambda entry: entry[0])
        for half in (f"{path}.bin", f"{path}.idx"):  # The path may be a Megatron prefix.
            entries = entries or list(_walk(fs, half, [], storage_root))
    except Exception as error:  # Each store's client has errors of its own.
        raise UserError(f"Cannot list {pattern}: {brief(error)}.") from None

    here, files = os.path.join(os.getcwd(), ""), []
    for inner_path, info in entries:
        uri, size = info["name"] if local else fs.unstrip_protocol(info["name"]), info["size"]
        if size is None:
            cause = "its server does not give its size"
            raise UserError(f"Cannot read {uri} in pieces: {cause}. Download it first.")
        name = pattern if location != pattern else uri.removeprefix(here)
        format, compression, _ = file_types.type_by_name(_own_name(uri, inner_path))
        tag = next((str(info[key]) for key in CONTENT_TAGS if info.get(key)), None)
        if tag and uri.startswith(_WEB):  # A web server's ETag only tells versions of one URL apart.
            tag = f"{uri} {tag}"
        stamp = f"{size}/{info['mtime']}/{info['created']}/{info['ino']}" if local else None
        files.append(InputFile(uri, name, inner_path, size, format, compression, tag, stamp))
    by_name = {file.name: file for file in files}
    read, left_out = files_of_rows(list(by_name), splits) if len(files) > 1 else (by_name, [])
    with ThreadPoolExecutor(16) as pool:
        files = list((map if local else pool.map)(_by_content, [by_name[name] for name in read]))
    if source.format != "auto":
        files = [replace(file, format=source.format) for file in files]
    if any(file.format != "text" for file in files):  # A data set's card is not part of its data.
        files = [file for file in files if file.inner_path.lower() != "readme.md"]
    return list(map(_by_prefix, files)), [by_name[name] for name in left_out]


def _own_name(uri: str, inner_path: str) -> str:
    return inner_path.partition("?")[0] if uri.startswith(_WEB) else inner_path


def _by_content(file: InputFile) -> InputFile:
    name = _own_name(file.uri, file.inner_path)
    if not (file.size and file_types.name_leaves_type_open(name)):
        return file
    try:
        return replace(file, **file_types.type_by_content(file.uri, name)._asdict())
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {brief(error)}.") from None


def _by_prefix(file: InputFile) -> InputFile:
    """Name a Megatron `.bin` or `.idx` file by the prefix that the pair shares."""
    if file.format != "megatron":
        return file
    if file.compression:
        raise UserError(f"{file.name}: Megatron's token files are read in place, so unpack it first.")
    return replace(file, uri=file.uri[:-4], name=file.name[:-4])


def _own_output(storage_root: str, searched: str) -> tuple[str, ...]:
    """The folders inside the searched one that rayapp writes to."""
    if storage_root == searched:
        inside = (storage.join(storage_root, name, "") for name in storage.list_names(storage_root))
        return tuple(one for one in inside if one.endswith("/tokens/") or storage.exists(f"{one}run.json"))
    return (f"{storage_root}/",) if storage_root.startswith(f"{searched}/") else ()


def _walk(fs: Any, path: str, exclude: list[str], storage_root: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every file that a file name, folder or glob stands for, with its path below the search's root."""
    if fs.isfile(path):
        yield path.rpartition("/")[2], fs.info(path)
        return
    root = path.rstrip("/")
    if fs.isdir(path):
        pending = list(fs.find(path, detail=True).values())
    elif glob.has_magic(path):
        while glob.has_magic(root):
            root = root.rpartition("/")[0]
        pending = list(fs.glob(path, detail=True).values())
        if path.endswith(("**", "**/*")):  # The folders' files are matched already.
            pending = [info for info in pending if info["type"] != "directory"]
    else:
        return
    output = _own_output(storage_root, root)
    excluded = [f"*/{pattern.strip('/')}{below}" for pattern in exclude for below in ("", "/*")]
    followed: set[str] = set()
    while pending:
        info = pending.pop()
        inner_path = info["name"][len(root) + 1 :]
        if any(part.startswith(".") or part in _CLUTTER for part in inner_path.split("/")):
            continue
        if info["name"].startswith(output) or any(fnmatch.fnmatch(f"/{inner_path}", one) for one in excluded):
            continue
        if info.get("islink"):
            target = os.path.realpath(info["name"])
            if target in followed or f"{os.path.realpath(root)}/".startswith(f"{target}/"):
                continue  # A loop of links.
            followed.add(target)
            info = fs.info(info["name"])
        if info["type"] == "file":
            yield inner_path, info
        elif info["type"] == "directory":
            pending += fs.ls(info["name"], detail=True)
