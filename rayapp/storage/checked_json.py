"""JSON files that carry a format version and, from version 2 on, a checksum of their content."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from rayapp.errors import Damaged
from rayapp.storage.files import read_json, require_format, write_json

_FIRST_CHECKED_FORMAT = 2


def write_checked_json(uri: str, content: dict[str, Any], *, indent: int | None = None) -> None:
    """`content` has the key `format`."""
    write_json(uri, content | {"checksum": _checksum(uri, content)}, indent=indent)


def read_checked_json(uri: str, newest_format: int, remedy: str = "") -> dict[str, Any]:
    """`remedy` ends the message if the file is damaged."""
    try:
        content = read_json(uri)
    except Damaged as error:
        raise Damaged(uri, error.cause, remedy) from None
    if not (isinstance(content, dict) and isinstance(content.get("format"), int)):
        raise Damaged(uri, "it states no format", remedy)
    require_format(content["format"], newest_format, uri)
    stated = content.pop("checksum", None)
    if (stated or content["format"] >= _FIRST_CHECKED_FORMAT) and stated != _checksum(uri, content):
        raise Damaged(uri, "it fails its checksum", remedy)
    return content


@contextmanager
def parsing(uri: str, remedy: str = "") -> Iterator[None]:
    """Turn errors from using a file's keys into Damaged. In version 1, damage shows only as content of the wrong shape."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Damaged(uri, "it does not hold what rayapp wrote", remedy) from None


def _checksum(uri: str, content: dict[str, Any]) -> str:
    """The file's name is hashed too, so that one file cannot pass for another."""
    return xxhash.xxh3_64_hexdigest(json.dumps([uri.rpartition("/")[2], content]).encode())
