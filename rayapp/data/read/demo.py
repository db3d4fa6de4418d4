"""Small corpora that every Python can make, so that the demos download no data."""

import itertools
import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from rayapp import storage
from rayapp.errors import UserError

PREFIX = "demo:"


def write_corpus(path: str, storage_root: str) -> str:
    """Save a built-in corpus as JSONL where every node can read it, and return its URI."""
    name = path.removeprefix(PREFIX)
    corpora = {"docs": _documentation, "code": _library_source, "sums": _sums}
    if name not in corpora:
        known = "demo:docs, demo:code, demo:sums and demo:mock"
        raise UserError(f"There is no {path}. The built-in corpora are {known}.")
    uri = storage.join(storage_root, "tokens", "demo", f"python-{platform.python_version()}-{name}.jsonl")
    content = "".join(json.dumps(record) + "\n" for record in corpora[name]()).encode()
    if not storage.exists(uri) or storage.read_bytes(uri) != content:
        storage.write_bytes(uri, content)
    return uri


def _library_source() -> Iterator[dict[str, str]]:
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield {"text": module.read_text(encoding="utf-8")}


def _documentation() -> Iterator[dict[str, str]]:
    from pydoc_data.topics import topics

    return ({"text": text} for text in dict.fromkeys(topics.values()))


def _sums() -> Iterator[dict[str, str]]:
    """Each pair of numbers once, so that no held-out sum is trained on the other way round."""
    for small, large in itertools.combinations_with_replacement(range(1, 21), 2):
        yield {"question": f"What is {large} + {small}?", "answer": str(large + small)}
