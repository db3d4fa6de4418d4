"""Naming a place: local paths and URIs."""

import json
import os
from typing import Any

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


def cache_folder() -> str:
    """Where this node keeps its copies of what is in a store."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rayapp")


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


def digest(*parts: Any) -> str:
    """A stable name for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
