"""Recognise a record's shape, and make of it what an objective learns from."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from rayapp.data.answers import expected_answer
from rayapp.data.chat.fields import QUESTION_KEYS, Columns, NamedFields, each_instance
from rayapp.data.chat.turns import (
    TRUTH,
    Turn,
    list_of,
    read_reasoning,
    read_tools,
    read_turns,
    text_of,
    turn,
    with_calls_linked,
    with_reasoning,
)
from rayapp.data.chat.unread import unread_text
from rayapp.data.read.field_paths import folded, value_at
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.squad import Question
from rayapp.recipe.objectives import Records

_SHAPE_KEYS = {*QUESTION_KEYS, "chosen", "rejected"}
_REPLIES = {"chosen", "rejected", "output", "completion", "answer"}
_SHAPE_FIELDS = {*QUESTION_KEYS, "input", "history", "output", "completion", "system", "reasoning"}
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "enable_thinking")
_HH_TURN = re.compile(r"\n\n(Human|Assistant):")


@dataclass(frozen=True)
class Shaping:
    records: Records
    columns: Columns = ()
    system: str | None = None
    answers: tuple[tuple[str, bool], ...] = ()
    """The fields that rewards compare with, and whether as numbers."""
    carried: tuple[str, ...] = ()
    """Fields to keep beside the tokens."""
    question_tokens: int | None = None
    """The most for a SQuAD question and its answer, to which its passage is shortened."""
    objective: str = "sft"
    """Its name, for messages."""

    @property
    def identity(self) -> tuple[Any, ...]:
        """Part of a shard's name."""
        rules = _KINDS[self.records].stored_name, self.columns, self.system, self.answers, self.carried
        return (*rules, self.question_tokens) if self.question_tokens else rules


class Dialogue(NamedTuple):
    turns: list[Turn]
    given: int
    """How many of them are the prompt, whose replies are not trained."""
    tools: list[Any] | None


class Raw(NamedTuple):
    """Text that goes through no template."""

    prompt: str
    completion: str | None


Side = Dialogue | Raw


class Example(NamedTuple):
    sides: list[Side]
    metadata: dict[str, Any]


class Dropped(IntEnum):
    """Shards hold these numbers."""

    NO_REPLY = 1
    EQUAL_SIDES = 2
    NO_QUESTION = 3
    UNDESIRABLE = 4


class Shaped(NamedTuple):
    """An example, and what its record has or lacks besides."""

    example: Example | Dropped
    unread: list[str]
    """The names of the fields whose text is not in it."""
    has_prompt: bool = True
    lacks_a_column: bool = False
    question: Question | None = None
    notes: frozenset[str] = frozenset()
    """Other keys for `describe_notes`."""


def is_plain_text(record: Any, shaping: Shaping) -> bool:
    if not isinstance(record, dict):
        return not _is_conversation(record)
    fields = _Fields(record, shaping).fields
    return "text" in fields and _SHAPE_KEYS.isdisjoint(fields)


def question_in(record: Any, shaping: Shaping) -> Question | None:
    return _Fields(record, shaping).question if isinstance(record, dict) else None


def read_examples(record: Any, shaping: Shaping) -> list[Shaped]:
    """One, except that KTO makes two of a pair, and Self-Instruct has one for each instance."""
    if isinstance(record, str):
        record = {"text" if shaping.records == "conversations" else "prompt": record}
    elif _is_conversation(record):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise Unreadable(f"a record should be an object, not {record!r:.60}")
    shaped = []
    for instance in each_instance(record, shaping.columns):
        fields = _Fields(instance, shaping)
        examples = _KINDS[shaping.records].read(fields)
        examples = [Dropped.NO_QUESTION] if fields.leave_the_question_blank() else examples
        has_prompt = examples[0] is not Dropped.NO_QUESTION and fields.has_prompt(examples[0])
        unread = fields.unread_text(examples, has_prompt)
        notes = frozenset(fields.notes(examples[0]) if isinstance(examples[0], Example) else ())
        shaped += [
            Shaped(one, unread, has_prompt, fields.lacks_a_column, fields.question, notes) for one in examples
        ]
    return shaped or [Shaped(Dropped.NO_REPLY, [])]


def texts_of(side: Side) -> list[str]:
    if isinstance(side, Raw):
        return [side.prompt, side.completion or ""]
    return [one[key] for one in side.turns for key in ("content", "reasoning_content") if key in one]


def _is_conversation(record: Any) -> bool:
    return isinstance(record, list) and bool(record) and isinstance(record[0], dict)


class _Fields(NamedFields):
    def __init__(self, record: dict[str, Any], shaping: Shaping) -> None:
        super().__init__(record, shaping.columns)
        self.shaping = shaping
        self.carried = {key: self.take(key) for key in shaping.carried if key in self.fields}

    def has_prompt(self, example: Example | Dropped) -> bool:
        if isinstance(example, Dropped):
            return True
        if isinstance(side := example.sides[0], Raw):
            return "prompt" in self.read and bool(side.prompt.strip())
        return any(one["role"] == "user" and one["content"] for one in side.turns)

    def unread_text(self, examples: list[Example | Dropped], has_prompt: bool) -> list[str]:
        self.read |= _KINDS[self.shaping.records].ignored
        if examples[0] in (Dropped.UNDESIRABLE, Dropped.EQUAL_SIDES) or not (unread := self.unread()):
            return []
        sides = [side for one in examples if isinstance(one, Example) for side in one.sides]
        named = (theirs or ours for ours, theirs in self.shaping.columns)
        hidden = set(
            map(folded, (*named, *_TEMPLATE_SETTINGS, *(field for field, _ in self.shaping.answers)))
        )
        return unread_text(unread, [text for side in sides for text in texts_of(side)], hidden, has_prompt)

    def notes(self, example: Example) -> Iterator[str]:
        """On what is probably not trained as the user means it. Called after `unread_text`."""
        first = example.sides[0]
        for ours, _ in self.shaping.columns:
            if ours in self.read or ours not in self.fields or ours not in _SHAPE_FIELDS:
                continue
            texts = [text for side in example.sides for text in texts_of(side)]
            if unread_text({ours: self.fields[ours]}, texts, (), has_prompt=True):
                yield f"overruled:{self.name(ours)[:60]}"
        if isinstance(first, Dialogue) and not self.fields.keys().isdisjoint(_TEMPLATE_SETTINGS):
            yield from (
                f"setting:{key}" for key in _TEMPLATE_SETTINGS if self.fields.get(key) not in (None, "", {})
            )
        if self.shaping.records == "conversations" and _has_empty_reply(first):
            yield "empty"
        if len(example.sides) == 2 and all(map(_repeats_prompt, example.sides)):
            yield "repeated prompt"

    def are_raw(self, *keys: str) -> bool:
        """Beside a system message, a string can only be a turn."""
        return self.are_text(*keys) and not (self.fields.get("system") or self.shaping.system)

    def leave_the_question_blank(self) -> bool:
        """As an empty cell does. With a prompt or turns of its own, a record needs no instruction."""
        if not self.are_text("instruction") or self.fields["instruction"].strip():
            return False
        asked_elsewhere = {"prompt", "messages"} & self.fields.keys() or (
            "chosen" in self.fields and not self.are_text("chosen")
        )
        return not (asked_elsewhere or self.text("input").strip())

    def context(self) -> list[Turn] | None:
        """The turns that a separate reply would follow."""
        if "prompt" in self.fields:
            return self.turns("prompt", "user")
        if "instruction" in self.fields:
            question, more = self.text("instruction"), self.text("input")
            return [*self._history(), turn("user", f"{question}\n{more}" if more else question)]
        return self.turns("messages") if "messages" in self.fields else None

    def dialogue(self, turns: list[Turn], given: int) -> Dialogue:
        if not (turns and turns[0]["role"] == "system") and (system := self._system() or self.shaping.system):
            turns, given = [turn("system", system), *turns], given + 1
        return Dialogue(with_calls_linked(turns), given, read_tools(self.take("tools")))

    def with_its_reasoning(self, side: Side | None) -> Side | None:
        """Reasoning beside a conversation is that of its last reply, unless that has its own."""
        if "reasoning" not in self.fields or not isinstance(side, Dialogue):
            return side
        last = max((index for index, one in enumerate(side.turns) if one["role"] == "assistant"), default=-1)
        reply = side.turns[last] if last >= side.given else None
        if not reply or "reasoning_content" in reply or "</think>" in reply["content"]:
            return side
        try:
            reply = with_reasoning(reply, read_reasoning(self.fields["reasoning"], self.name("reasoning")))
        except Unreadable:  # It is then named as unread.
            return side
        self.read.add("reasoning")
        return side._replace(turns=[*side.turns[:last], reply, *side.turns[last + 1 :]])

    def unknown(self) -> Unreadable:
        found = ", ".join(repr(key[:40]) for key in list(self.record)[:12]) or "none"
        return Unreadable(
            f"{self.shaping.objective} needs {_KINDS[self.shaping.records].wanted} (found: {found}). "
            "If they go by other names, map them with the source's 'columns'"
        )

    def _system(self) -> str:
        if isinstance(self.fields.get("system"), list):
            message = {"role": "system", "content": self.take("system")}
            return read_turns([message], self.name("system"), self._passed_over)[-1]["content"]
        return self.text("system")

    def _history(self) -> list[Turn]:
        turns: list[Turn] = []
        for exchange in list_of(self.take("history") or [], "history"):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise Unreadable(f"'history' should hold pairs of texts, not {exchange!r:.60}")
            turns += map(turn, ("user", "assistant"), (text_of(text, "history") for text in exchange))
        return turns


def _as_conversation(record: _Fields) -> list[Example | Dropped]:
    fields = record.fields
    # Beside other shapes, a label of 0 may well be a class.
    label = fields.get("label", True)
    is_verdict = "completion" in fields or record.name("label") == "kto_tag"
    if not _label(label) if is_verdict else str(label).lower() == "false":
        return [Dropped.UNDESIRABLE]
    side = record.with_its_reasoning(_demonstration(record))
    if side is None and "chosen" in fields and "rejected" in fields:
        side = _sides(record)[0]
    elif side is None and "text" in fields and _SHAPE_KEYS.isdisjoint(fields):
        side = Raw("", record.text("text"))
    elif side is None:
        raise record.unknown()
    return [_example([_with_marked_prompt_trained(side)], record.carried)]


def _with_marked_prompt_trained(side: Side) -> Side:
    if isinstance(side, Raw) or not any(one.get("weight") for one in side.turns[: side.given]):
        return side
    prompt = [{"weight": 0} | one for one in side.turns[: side.given]]
    return Dialogue(prompt + side.turns[side.given :], 0, side.tools)


def _as_pair(record: _Fields) -> list[Example | Dropped]:
    if not ("chosen" in record.fields and "rejected" in record.fields):
        raise record.unknown()
    metadata = {"margin": _margin(record.fields["margin"])} if record.fields.get("margin") else {}
    return [_example(_sides(record), metadata)]


def _as_labelled(record: _Fields) -> list[Example | Dropped]:
    if "label" in record.fields and (side := record.with_its_reasoning(_demonstration(record, True))):
        return [_example([side], {"label": _label(record.fields["label"])}, needs_question=True)]
    if not ("chosen" in record.fields and "rejected" in record.fields):
        raise record.unknown()
    pair = _example(_sides(record), {})
    if isinstance(pair, Dropped):
        return [pair]
    return [Example([side], {"label": side is pair.sides[0]}) for side in pair.sides]


def _as_prompt(record: _Fields) -> list[Example | Dropped]:
    fields, side = record.fields, _prompt(record)
    of_verl = value_at(fields.get("reward_model"), "ground_truth")
    answers = fields.get("answer"), of_verl, fields.get("output"), fields.get("completion")
    answer = next((one for one in answers if one is not None), None)
    if isinstance(side, Dialogue):
        turns = list(side.turns)
        while turns and turns[-1]["role"] == "assistant":
            reply = turns.pop()["content"]
            answer = reply if answer is None else answer
        if not _asks(turns):
            return [Dropped.NO_QUESTION]
        side = Dialogue(turns, len(turns), side.tools)
    elif not side.prompt.strip():
        return [Dropped.NO_QUESTION]
    whole = record.record | ({} if answer is None else {"answer": answer})
    for field, numeric in record.shaping.answers:
        expected_answer(whole, field, numeric)
    return [Example([side], {"record": whole, "prompt": side[0], "tools": getattr(side, "tools", None)})]


class _Kind(NamedTuple):
    read: Callable[[_Fields], list[Example | Dropped]]
    stored_name: str
    """Part of its shards' names, and so fixed."""
    wanted: str
    ignored: set[str]
    """Fields that are there for other objectives, and need no warning."""


_KINDS: dict[Records, _Kind] = {
    "conversations": _Kind(
        _as_conversation,
        "sft",
        "'messages', 'instruction' and 'output', or 'prompt' and 'completion'",
        {"chosen", "rejected"},
    ),
    "pairs": _Kind(_as_pair, "dpo", "'chosen' and 'rejected'", _REPLIES),
    "whole_pairs": _Kind(_as_pair, "reward", "'chosen' and 'rejected'", _REPLIES),
    "labelled": _Kind(
        _as_labelled, "kto", "'prompt', 'completion' and 'label', or 'chosen' and 'rejected'", _REPLIES
    ),
    "prompts": _Kind(
        _as_prompt, "grpo", "'prompt', 'question', 'instruction' or 'messages'", {*_REPLIES, "reasoning"}
    ),
}


def _demonstration(record: _Fields, last_reply_only: bool = False) -> Side | None:
    """A record's own conversation or completion, as opposed to the sides of a pair."""
    fields = record.fields
    if "messages" in fields and "completion" not in fields:
        turns = record.turns("messages")
        if fields.keys().isdisjoint(("chosen", "output")) or (turns and turns[-1]["role"] == "assistant"):
            return record.dialogue(turns, max(0, len(turns) - 1) if last_reply_only else 0)
        record.read.remove("messages")  # Another field may be the prompt.
    if record.are_raw("prompt", "completion"):
        return Raw(record.text("prompt"), record.text("completion"))
    if fields.keys().isdisjoint(("completion", "output")) or (context := record.context()) is None:
        return None
    if "completion" in fields:
        return record.dialogue(context + record.turns("completion", "assistant"), len(context))
    given = len(context) if last_reply_only or "prompt" in fields else 0  # Or its history is trained too.
    return record.dialogue([*context, turn("assistant", record.text("output"))], given)


def _prompt(record: _Fields) -> Side:
    fields = record.fields
    if "chosen" in fields and "rejected" in fields:
        side = _sides(record)[0]
        return (
            Raw(side.prompt, None) if isinstance(side, Raw) else side._replace(turns=side.turns[: side.given])
        )
    if record.are_raw("prompt") and "messages" not in fields:
        return Raw(record.text("prompt"), None)
    context = record.turns("messages") if "messages" in fields else record.context()
    if context is None:
        raise record.unknown()
    return record.dialogue(context, 0)


def _sides(record: _Fields) -> list[Side]:
    keys = "chosen", "rejected"
    if record.are_text(*keys) and record.fields.keys().isdisjoint(("instruction", "messages")):
        texts = [record.text(key) for key in keys]
        if record.are_raw("prompt"):
            return [Raw(record.text("prompt"), text) for text in texts]
        if "prompt" not in record.fields and all(text.startswith("\n\nHuman: ") for text in texts):
            return _after_shared_turns(record, *map(_hh_turns, texts))
        if "prompt" not in record.fields:
            end = _end_of_shared_words(*texts)
            return [Raw(texts[0][:end], text[end:]) for text in texts]
    sides = [record.turns(key, "assistant") for key in keys]
    whole = all(side and side[0]["role"] != "assistant" for side in sides)
    if whole or (context := record.context()) is None:
        return _after_shared_turns(record, *sides)
    return [record.dialogue(context + side, len(context)) for side in sides]


def _after_shared_turns(record: _Fields, *sides: list[Turn]) -> list[Side]:
    shared = 0
    for index, (one, other) in enumerate(zip(*sides, strict=False)):
        if one["role"] == other["role"] == "assistant":
            shared = index
        if one | {"weight": 0} != other | {"weight": 0}:
            break
    return [record.dialogue(side, shared) for side in sides]


def _hh_turns(text: str) -> list[Turn]:
    _, *parts = _HH_TURN.split(text)
    speakers = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(turn, speakers, map(str.strip, parts[1::2])))


def _end_of_shared_words(*texts: str) -> int:
    end = len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)
    while end and (texts[0][end - 1].isspace() or any(text[end : end + 1].isalnum() for text in texts)):
        end -= 1
    return end


def _example(sides: list[Side], metadata: dict[str, Any], needs_question: bool = False) -> Example | Dropped:
    if len(sides) == 2 and sides[0] == sides[1]:
        return Dropped.EQUAL_SIDES
    for number, side in enumerate(sides):
        if isinstance(side, Raw):
            continue
        end = len(side.turns)
        while end > side.given and not is_trained(side, end - 1):
            end -= 1
        if end == side.given:
            return Dropped.NO_REPLY
        if (needs_question or len(sides) == 2) and not _asks(side.turns[: side.given]):
            return Dropped.NO_QUESTION
        sides[number] = side if end == len(side.turns) else side._replace(turns=side.turns[:end])
    return Example(sides, metadata)


def is_trained(dialogue: Dialogue, index: int) -> bool:
    one = dialogue.turns[index]
    return index >= dialogue.given and bool(one.get("weight", one["role"] == "assistant"))


def _has_empty_reply(side: Side) -> bool:
    if isinstance(side, Raw):
        return bool(side.prompt) and not (side.completion or "").strip()
    blank = [index for index, one in enumerate(side.turns) if not one["content"].strip()]
    return bool(blank) and any(
        is_trained(side, index) and side.turns[index].keys().isdisjoint(("tool_calls", "reasoning"))
        for index in blank
    )


def _repeats_prompt(side: Side) -> bool:
    prompt = side.prompt.strip() if isinstance(side, Raw) else ""
    return " " in prompt and texts_of(side)[1].lstrip().startswith(prompt)


def _asks(turns: list[Turn]) -> bool:
    return bool(turns) and turns[-1]["role"] in ("user", "tool")


def _label(value: Any) -> bool:
    if (label := TRUTH.get(str(value).strip().lower())) is None:
        raise Unreadable(f"'label' should be true or false, not {value!r:.60}")
    return label


def _margin(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(margin := float(value)):
            return margin
    raise Unreadable(f"'margin' should be a number, not {value!r:.60}")
