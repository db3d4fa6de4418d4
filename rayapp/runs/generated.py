"""The folder that `generate` fills: a file for each part of the input, and a record of what they were made from."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rayapp import storage
from rayapp.data.read.files import identity
from rayapp.errors import UserError

FORMAT = 2
# Hidden, so that a source whose path is the folder reads only the records.
_MARKER, _WORK = ".generation.json", ".work"
_PART = re.compile(r"part-\d+\.jsonl")


@dataclass
class Generated:
    folder: str
    prompts: int
    records: int = 0
    """Fewer than the prompts, if some had no completion or pair to keep."""
    truncated: int = 0
    """The records whose completions all ran into `max_new_tokens` or the context's end."""

    def count(self, lines: bytes) -> None:
        for record in map(json.loads, lines.splitlines()):
            self.records += 1
            self.truncated += "stop" not in record["finish_reasons"]


class GenerationFolder:
    def __init__(self, uri: str, inputs: Sequence[str]) -> None:
        """Refuses a folder that holds the user's files, or that would be read as input the next time."""
        self.uri, self._marker, self.work = uri, storage.join(uri, _MARKER), storage.join(uri, _WORK)
        if storage.is_local(uri) and os.path.isfile(uri):
            raise UserError(f"{uri} is a file, and the output is a folder.")
        own = storage.join(identity(uri), "")
        for name in inputs:
            other = storage.join(identity(storage.absolute(name)).removesuffix("/"), "")
            if own.startswith(other) or other.startswith(own):
                raise UserError(f"{uri} overlaps the input {name}. Choose another folder.")
        names = storage.list_names(uri)
        if _MARKER not in names and any(not name.startswith(".") for name in names):
            raise UserError(f"{uri} holds files that `generate` did not write. Choose another folder.")

    def require_same(self, made_from: dict[str, Any]) -> None:
        """Refuse to mix the parts that are there with others. `made_from` may lack keys that are not known yet."""
        if not self.parts():
            return
        stored = self._read()["made_from"]
        if changed := [key for key, value in made_from.items() if stored.get(key) != value]:
            raise UserError(
                f"{self.uri} was written with another {' and '.join(changed)}. Choose another folder, or give --overwrite."
            )

    def claim(self, made_from: dict[str, Any], part_size: int, overwrite: bool) -> int:
        """Returns the prompts in a part, which stay as they were when the first part was written."""
        for name in self.parts() if overwrite else ():
            storage.remove(storage.join(self.uri, name))
        self.require_same(made_from)
        if self.parts():
            return self._read()["part_size"]
        content = {"format": FORMAT, "made_from": made_from, "part_size": part_size}
        storage.write_checked_json(self._marker, content, indent=2)
        return part_size

    def parts(self) -> list[str]:
        return list(filter(_PART.fullmatch, storage.list_names(self.uri)))

    def _read(self) -> dict[str, Any]:
        return storage.read_checked_json(self._marker, FORMAT, "Give --overwrite.")


def part_name(first_prompt: int) -> str:
    return f"part-{first_prompt:010d}.jsonl"
