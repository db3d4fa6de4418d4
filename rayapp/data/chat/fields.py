"""A record's fields under our names, and which of them have been read."""

import math
import re
from contextlib import suppress
from typing import Any

from rayapp.data.chat.turns import REASONING, Turn, decoded, list_of, objects_of, read_turns, text_of, turn
from rayapp.data.read.field_paths import first_steps, folded, value_at
from rayapp.data.read.formats import MAX_RECORD_CHARS, Unreadable
from rayapp.data.read.squad import is_question, read_question

Columns = tuple[tuple[str, str | None], ...]
"""Our name, and the record's name or dotted path."""

QUESTION_KEYS = {"messages", "instruction", "prompt"}
_REPLY_KEYS = {"output", "completion", "chosen", "answer"}
_ALIASES = {
    "conversations": "messages",
    "conversation": "messages",
    "question": "instruction",
    "response": "output",
    "gt_answer": "answer",
    "kto_tag": "label",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
} | dict.fromkeys(REASONING, "reasoning")
_EITHER_TEXT_OR_TURNS = {"prompt", "context", "completion", "chosen", "rejected"}
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.DOTALL
)
# Some records say in such a field whether, or how hard, their model reasoned.
_SETTING = re.compile(r"\s*(on|off|true|false|none|low|medium|high)?\s*", re.IGNORECASE)


class NamedFields:
    """Without those that are null, or NaN as pandas has it."""

    def __init__(self, record: dict[str, Any], columns: Columns) -> None:
        self.record = record
        fields = self.fields = {
            folded(key): one
            for key, one in record.items()
            if one is not None and not (type(one) is float and math.isnan(one))
        }
        self.read: set[str] = set()
        self._names: dict[str, str] = {}
        self._passed_over: dict[str, Any] = {}
        """By the record's names: what is inside a field of which only some is read."""
        self.lacks_a_column = False
        if columns:
            self._rename(columns)
        self.question = None
        if is_question(fields) and _REPLY_KEYS.isdisjoint(fields):
            self.question = asked = read_question(fields)
            del fields["context"], fields["question"]
            fields |= {"prompt": asked.prompt(), "completion": asked.reply}
            self.read |= {"answers", "plausible_answers", "title"}
        if not _ALIASES.keys().isdisjoint(fields):
            self._apply_aliases()
        if isinstance(value_at(fields.get("functions"), "0.name"), str):  # OpenAI's older name.
            self._alias("functions", "tools")
        for key in _EITHER_TEXT_OR_TURNS & fields.keys():  # A table's cell holds messages as text.
            if isinstance(fields[key], str) and _MESSAGES_AS_TEXT.match(fields[key]):
                fields[key] = list_of(fields[key], self.name(key))
        if "context" in fields:
            self._alias("context", "input" if isinstance(fields["context"], str) else "prompt")
        if "input" in fields and QUESTION_KEYS.isdisjoint(fields) and not _REPLY_KEYS.isdisjoint(fields):
            self._ask_with_input()
        if "instruction" in fields and "answer" in fields:
            self._alias("answer", "output")

    def name(self, key: str) -> str:
        return self._names.get(key, key)

    def take(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.fields.get(key, default)

    def text(self, key: str) -> str:
        return text_of(self.take(key, ""), self.name(key))

    def turns(self, key: str, role: str | None = None) -> list[Turn]:
        """With a role, the field may also be the text of one turn."""
        if role and not isinstance(self.fields[key], list | dict):
            return [turn(role, self.text(key))]
        return read_turns(self.take(key), self.name(key), self._passed_over)

    def are_text(self, *keys: str) -> bool:
        return all(isinstance(self.fields.get(key), str) for key in keys)

    def unread(self) -> dict[str, Any]:
        """By the record's names."""
        rest = {self.name(key): one for key, one in self.fields.items() if key not in self.read}
        return rest | self._passed_over

    def _rename(self, columns: Columns) -> None:
        for ours, theirs in columns:
            steps = list(first_steps(self.record, theirs or ours))
            if theirs and value_at(self.record, theirs) is None:
                self.lacks_a_column |= not any(rest is None for _, rest in steps)
            for key, rest in steps[:1] if theirs else (step for step in steps if step[1] is None):
                whole = self.fields.pop(folded(key), None)
                if rest is not None and whole is not None:
                    with suppress(Unreadable):  # A table's cell holds it as text.
                        self._passed_over[key] = decoded(whole, key)
        for ours, theirs in columns:
            if theirs and (value := value_at(self.record, theirs)) is not None:
                self.fields[ours], self._names[ours] = value, theirs

    def _apply_aliases(self) -> None:
        for theirs, ours in _ALIASES.items():
            if (value := self.fields.get(theirs)) is None:
                continue
            if ours == "reasoning" and not isinstance(value, list | dict) and _SETTING.fullmatch(str(value)):
                del self.fields[theirs]
            else:
                self._alias(theirs, ours)

    def _alias(self, theirs: str, ours: str) -> None:
        if ours not in self.fields:
            self.fields[ours] = self.fields.pop(theirs)
            self._names[ours] = self._names.get(theirs) or next(first_steps(self.record, theirs))[0]

    def _ask_with_input(self) -> None:
        """In OpenAI's preference format, it is a request with messages and tools."""
        given, name = self.fields["input"], self.name("input")
        if (
            isinstance(given, str)
            and isinstance(self.fields.get("chosen"), list)
            and _MESSAGES_AS_TEXT.match(given)
        ):
            given = self.fields["input"] = decoded(given, name)
        if isinstance(given, dict) and "messages" in given:
            del self.fields["input"]
            for key, one in given.items():
                ours = {"messages": "prompt", "tools": "tools"}.get(key)
                if ours and ours not in self.fields:
                    self.fields[ours], self._names[ours] = one, f"{name}.{key}"
                else:
                    self._passed_over[f"{name}.{key}"] = one
        else:
            self._alias("input", "instruction" if isinstance(given, str) else "prompt")


def each_instance(record: dict[str, Any], columns: Columns) -> list[dict[str, Any]]:
    """Self-Instruct gives one instruction several inputs and outputs. Any other record stands for itself."""
    keys = {folded(key): key for key, one in record.items() if one is not None}
    if "instances" not in keys or not str(record[keys["instances"]]).lstrip().startswith(("[", "{")):
        return [record]
    named = {folded(theirs or ours).partition(".")[0] for ours, theirs in columns}
    if "instances" in named or not ("instruction" in keys or dict(columns).get("instruction")):
        return [record]
    if not _REPLY_KEYS.isdisjoint(keys) or "response" in keys:
        return [record]
    key = keys["instances"]
    instances = objects_of(record[key], key)
    shared = {name: one for name, one in record.items() if name != key}
    if not all(isinstance(one, dict) for one in instances):
        raise Unreadable(f"{key!r} should hold objects with 'input' and 'output', not {instances!r:.60}")
    if len(instances) * len(str(shared)) > MAX_RECORD_CHARS:
        raise Unreadable(
            f"repeated for its {len(instances):,} instances, this record is over {MAX_RECORD_CHARS:,} characters"
        )
    return [shared | one for one in instances]
