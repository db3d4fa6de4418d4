"""Two small corpora that come with every Python, so that the demo downloads nothing."""

import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from rayapp import storage
from rayapp.errors import UserError

PREFIX = "demo:"


def write_corpus(path: str, storage_root: str) -> str:
    """Save `demo:docs` or `demo:code` as JSONL where every node can read it, and say where."""
    name = path.removeprefix(PREFIX)
    corpora = {"docs": _documentation, "code": _library_source}
    if name not in corpora:
        raise UserError(f"There is no {path}. The built-in corpora are demo:docs and demo:code.")
    uri = storage.join(storage_root, "tokens", "demo", f"python-{platform.python_version()}-{name}.jsonl")
    if not storage.exists(uri):
        storage.write_bytes(
            uri, "".join(json.dumps({"text": text}) + "\n" for text in corpora[name]()).encode()
        )
    return uri


def _library_source() -> Iterator[str]:
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield module.read_text(encoding="utf-8")


def _documentation() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from dict.fromkeys(topics.values())
