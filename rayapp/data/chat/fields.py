"""A record's fields under our names, and which of them have been read."""

import math
from contextlib import suppress
from typing import Any

from rayapp.data.chat.turns import Turn, decoded, read_turns, turn
from rayapp.data.read.field_paths import first_steps, folded, value_at
from rayapp.data.read.formats import Unreadable, text_of
from rayapp.data.read.reader import ExampleOptions
from rayapp.data.read.squad import Question

QUESTION_KEYS = {"messages", "instruction", "prompt"}


class RecordFields(dict[str, Any]):
    """The fields by lower-case name, after the source's `columns`. Nulls and pandas' NaN are left out."""

    def __init__(self, record: dict[str, Any], options: ExampleOptions) -> None:
        for key, value in record.items():
            if value is not None and not (type(value) is float and math.isnan(value)):
                self[folded(key)] = value
        self.original, self.options = record, options
        self.read: set[str] = set()
        self.names: dict[str, str] = {}
        """The record's own name for each field that was renamed."""
        self.passed_over: dict[str, Any] = {}
        """What is inside a field of which only a part is read, by the record's own names."""
        self.question: Question | None = None
        self.lacks_a_column = False
        if options.columns:
            self._apply_columns()

    def has(self, *keys: str) -> bool:
        return all(map(self.__contains__, keys))

    def lacks(self, *keys: str) -> bool:
        return self.keys().isdisjoint(keys)

    def are_text(self, *keys: str) -> bool:
        return keys[0] in self and all(isinstance(self.get(key), str) for key in keys)

    def name(self, key: str) -> str:
        return self.names.get(key, key)

    def alias(self, theirs: str, ours: str) -> None:
        """Rename a field, if the record has it and has none of our name."""
        if theirs in self and ours not in self:
            self[ours] = self.pop(theirs)
            self.names[ours] = self.names.get(theirs) or next(first_steps(self.original, theirs))[0]

    def take(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.get(key, default)

    def text(self, key: str) -> str:
        return text_of(self.take(key, ""), self.name(key))

    def turns(self, key: str, role: str | None = None) -> list[Turn]:
        """With a role, the field may also be the text of one turn."""
        if role and not isinstance(self[key], list | dict):
            return [turn(role, self.text(key))]
        return read_turns(self.take(key), self.name(key), self.passed_over)

    def _apply_columns(self) -> None:
        mapped = {}
        for ours, theirs in self.options.columns:
            steps = list(first_steps(self.original, theirs or ours))
            exact = [step for step in steps if step[1] is None]
            if theirs and (value := value_at(self.original, theirs)) is not None:
                mapped[ours], self.names[ours] = value, theirs
            elif theirs and not exact:
                self.lacks_a_column = True
            for key, rest in steps[:1] if theirs else exact:
                whole = self.pop(folded(key), None)
                if rest is not None and whole is not None:
                    with suppress(Unreadable):  # A table's cell holds it as text.
                        self.passed_over[key] = decoded(whole, key)
        self.update(mapped)
