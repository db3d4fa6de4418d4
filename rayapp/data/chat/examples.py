"""From a record's standard fields to the examples that an objective learns from."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from rayapp.data.answers import expected_answer
from rayapp.data.chat import turns as messages
from rayapp.data.chat.fields import QUESTION_KEYS, RecordFields
from rayapp.data.chat.record_notes import likely_mistakes, unused_fields
from rayapp.data.chat.record_shapes import split_instances, standard_fields
from rayapp.data.chat.turns import TRUTH, Conversation, RawText, Side, Turn, turn
from rayapp.data.read.formats import MissingField, Unreadable, found_names, text_of
from rayapp.data.read.reader import ExampleOptions
from rayapp.data.read.squad import Question
from rayapp.recipe.objectives import Records

_PAIR = "chosen", "rejected"
_REPLIES = {*_PAIR, "output", "completion", "answer"}


class Example(NamedTuple):
    sides: list[Side]
    metadata: dict[str, Any]


class Dropped(IntEnum):
    """Why an example is dropped. Shards hold these numbers."""

    NO_REPLY = 1
    EQUAL_SIDES = 2
    NO_QUESTION = 3
    UNDESIRABLE = 4


Outcomes = list[Example | Dropped]


class Parsed(NamedTuple):
    """An example, and what to tell the user about its record."""

    example: Example | Dropped
    unused: list[str]
    """The names of the fields whose text is not in the example."""
    notes: frozenset[str] = frozenset()
    """Other keys for `describe_notes`."""
    has_prompt: bool = True
    lacks_a_column: bool = False
    question: Question | None = None


def parse_record(record: Any, options: ExampleOptions) -> list[Parsed]:
    """One example, except that a pair makes two labelled ones, and Self-Instruct one for each instance."""
    instances = split_instances(as_record(record, options), options)
    parsed = [one for instance in instances for one in _parse(standard_fields(instance, options))]
    return parsed or [Parsed(Dropped.NO_REPLY, [])]


def as_record(record: Any, options: ExampleOptions) -> dict[str, Any]:
    """Give a bare text or conversation its field."""
    if isinstance(record, str):
        record = {"text" if options.records == "conversations" else "prompt": record}
    elif _is_conversation(record):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise Unreadable(f"a record should be an object, not {record!r:.60}")
    return record


def is_plain_text(record: Any, options: ExampleOptions) -> bool:
    if isinstance(record, dict):
        return _is_text(standard_fields(record, options))
    return not _is_conversation(record)


def _is_conversation(record: Any) -> bool:
    return isinstance(record, list) and bool(record) and isinstance(record[0], dict)


def _is_text(record: RecordFields) -> bool:
    return "text" in record and record.lacks(*QUESTION_KEYS, *_PAIR)


def _parse(record: RecordFields) -> list[Parsed]:
    kind = _KINDS[record.options.records]
    if not (examples := kind.build(record)):
        raise MissingField(
            f"{record.options.objective} needs {kind.wanted} {found_names(record.original)}. "
            "If they go by other names, map them with the source's 'columns', or reshape the record with its 'transform'"
        )
    examples = [Dropped.NO_QUESTION] if _has_blank_question(record) else examples
    first, sides = examples[0], [side for one in examples if isinstance(one, Example) for side in one.sides]
    has_prompt = _has_prompt(record, sides[0]) if sides else first is not Dropped.NO_QUESTION
    record.read.update(kind.ignored, record.options.carried)
    silent = not sides and first in (Dropped.UNDESIRABLE, Dropped.EQUAL_SIDES)
    unused = [] if silent else unused_fields(record, sides, has_prompt)
    notes = frozenset(likely_mistakes(record, first.sides) if isinstance(first, Example) else ())
    about = unused, notes, has_prompt, record.lacks_a_column, record.question
    return [Parsed(one, *about) for one in examples]


def _has_prompt(record: RecordFields, side: Side) -> bool:
    if isinstance(side, RawText):
        return "prompt" in record.read and bool(side.prompt.strip())
    return any(one["role"] == "user" and one["content"] for one in side.turns)


def _has_blank_question(record: RecordFields) -> bool:
    """Whether the instruction is blank, as from an empty cell. A record with a prompt or turns of its own needs no instruction."""
    if not record.are_text("instruction") or record["instruction"].strip():
        return False
    has_turns = not (record.lacks("prompt", "messages") and isinstance(record.get("chosen", ""), str))
    return not (has_turns or record.text("input").strip())


def _as_conversation(record: RecordFields) -> Outcomes:
    # Beside other shapes, a label of 0 may well be a class.
    label, is_verdict = record.get("label", True), "completion" in record or record.name("label") == "kto_tag"
    if not _label(label) if is_verdict else str(label).lower() == "false":
        return [Dropped.UNDESIRABLE]
    side = _with_reasoning(record, _demonstration(record))
    if side is None and record.has(*_PAIR):
        side = _pair(record)[0]
    elif side is None and _is_text(record):
        side = RawText("", record.text("text"))
    elif side is None:
        return []
    if isinstance(side, Conversation) and any(one.get("weight") for one in side.turns[: side.given]):
        prompt = [{"weight": 0} | one for one in side.turns[: side.given]]  # Only its weighted turns count.
        side = Conversation(prompt + side.turns[side.given :], 0, side.tools)
    return [_example([side], {key: record[key] for key in record.options.carried if key in record})]


def _as_pair(record: RecordFields) -> Outcomes:
    if not record.has(*_PAIR):
        return []
    metadata = {"margin": _margin(record["margin"])} if record.get("margin") else {}
    return [_example(_pair(record), metadata)]


def _as_labelled(record: RecordFields) -> Outcomes:
    if "label" in record and (side := _with_reasoning(record, _demonstration(record, last_reply_only=True))):
        return [_example([side], {"label": _label(record["label"])}, needs_question=True)]
    if not record.has(*_PAIR):
        return []
    if isinstance(pair := _example(_pair(record), {}), Dropped):
        return [pair]
    return [Example([side], {"label": side is pair.sides[0]}) for side in pair.sides]


def _as_prompt(record: RecordFields) -> Outcomes:
    if (side := _prompt(record)) is None:
        return []
    answer = next((record[key] for key in ("answer", "output", "completion") if key in record), None)
    if isinstance(side, Conversation):
        turns = list(side.turns)
        while turns and turns[-1]["role"] == "assistant":
            reply = turns.pop()["content"]
            answer = reply if answer is None else answer
        side = Conversation(turns, len(turns), side.tools or messages.read_tools(record.options.tools))
    elif record.options.tools:
        raise Unreadable(
            "train.grpo.tools need a chat, and 'prompt' is plain text. Make it a list of messages"
        )
    if not (_asks(side.turns) if isinstance(side, Conversation) else side.prompt.strip()):
        return [Dropped.NO_QUESTION]
    whole = record.original | ({} if answer is None else {"answer": answer})
    for field, numeric in record.options.answers:
        expected_answer(whole, field, numeric)
    return [Example([side], {"record": whole, "prompt": side[0], "tools": getattr(side, "tools", None)})]


class _Kind(NamedTuple):
    build: Callable[[RecordFields], Outcomes]
    """Gives nothing if the record lacks the `wanted` fields."""
    wanted: str
    ignored: set[str] = _REPLIES
    """Fields that are there for other objectives, and need no warning."""


_KINDS: dict[Records, _Kind] = {
    "conversations": _Kind(
        _as_conversation, "'messages', 'instruction' and 'output', or 'prompt' and 'completion'", {*_PAIR}
    ),
    "pairs": _Kind(_as_pair, "'chosen' and 'rejected'"),
    "whole_pairs": _Kind(_as_pair, "'chosen' and 'rejected'"),
    "labelled": _Kind(_as_labelled, "'prompt', 'completion' and 'label', or 'chosen' and 'rejected'"),
    "prompts": _Kind(
        _as_prompt, "'prompt', 'question', 'instruction' or 'messages'", {*_REPLIES, "reasoning"}
    ),
}


def _demonstration(record: RecordFields, last_reply_only: bool = False) -> Side | None:
    """A record's own conversation or completion, as opposed to the sides of a pair."""
    if "messages" in record and "completion" not in record:
        turns = record.turns("messages")
        if record.lacks("chosen", "output") or (turns and turns[-1]["role"] == "assistant"):
            return _conversation(record, turns, max(0, len(turns) - 1) if last_reply_only else 0)
        record.read.remove("messages")  # Another field may be the prompt.
    if _are_raw(record, "prompt", "completion"):
        return RawText(record.text("prompt"), record.text("completion"))
    if record.lacks("completion", "output") or (context := _context(record)) is None:
        return None
    if "completion" in record:
        return _conversation(record, context + record.turns("completion", "assistant"), len(context))
    given = len(context) if last_reply_only or "prompt" in record else 0  # Or its history is trained too.
    return _conversation(record, [*context, turn("assistant", record.text("output"))], given)


def _prompt(record: RecordFields) -> Side | None:
    if record.has(*_PAIR):
        side = _pair(record)[0]
        if isinstance(side, RawText):
            return RawText(side.prompt, None)
        return side._replace(turns=side.turns[: side.given])
    if _are_raw(record, "prompt") and "messages" not in record:
        return RawText(record.text("prompt"), None)
    context = record.turns("messages") if "messages" in record else _context(record)
    return None if context is None else _conversation(record, context, 0)


def _pair(record: RecordFields) -> list[Side]:
    if record.are_text(*_PAIR) and record.lacks("instruction", "messages"):
        texts = [record.text(key) for key in _PAIR]
        if _are_raw(record, "prompt"):
            return [RawText(record.text("prompt"), text) for text in texts]
        if "prompt" not in record:
            end = _end_of_shared_words(*texts)
            return [RawText(texts[0][:end], text[end:]) for text in texts]
    sides = [record.turns(key, "assistant") for key in _PAIR]
    whole = all(side and side[0]["role"] != "assistant" for side in sides)
    if not whole and (context := _context(record)) is not None:
        return [_conversation(record, context + side, len(context)) for side in sides]
    shared = 0
    for index, (one, other) in enumerate(zip(*sides, strict=False)):
        if one["role"] == other["role"] == "assistant":
            shared = index
        if one | {"weight": 0} != other | {"weight": 0}:
            break
    return [_conversation(record, side, shared) for side in sides]


def _are_raw(record: RecordFields, *keys: str) -> bool:
    """Whether the fields are text for no template. Beside a system message, a string can only be a turn."""
    return record.are_text(*keys) and not (
        record.get("system") or record.options.system or record.options.chat
    )


def _context(record: RecordFields) -> list[Turn] | None:
    """The turns that a separate reply would follow."""
    if "prompt" in record:
        return record.turns("prompt", "user")
    if "instruction" not in record:
        return record.turns("messages") if "messages" in record else None
    question, more = record.text("instruction"), record.text("input")
    turns: list[Turn] = []
    for exchange in messages.list_of(record.take("history") or [], "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise Unreadable(f"'history' should hold pairs of texts, not {exchange!r:.60}")
        turns += map(turn, ("user", "assistant"), (text_of(text, "history") for text in exchange))
    return [*turns, turn("user", f"{question}\n{more}" if more else question)]


def _conversation(record: RecordFields, turns: list[Turn], given: int) -> Conversation:
    """Add the record's system message and tools to the turns."""
    if not (turns and turns[0]["role"] == "system"):
        if isinstance(record.get("system"), list):
            message = {"role": "system", "content": record.take("system")}
            system = messages.read_turns([message], record.name("system"), record.passed_over)[-1]["content"]
        else:
            system = record.text("system")
        if system := system or record.options.system:
            turns, given = [turn("system", system), *turns], given + 1
    return Conversation(messages.with_calls_linked(turns), given, messages.read_tools(record.take("tools")))


def _with_reasoning(record: RecordFields, side: Side | None) -> Side | None:
    """Give the record's reasoning to its last reply, unless that has its own."""
    if "reasoning" in record and isinstance(side, Conversation):
        replies = [n for n, one in enumerate(side.turns) if one["role"] == "assistant" and n >= side.given]
        reply = side.turns[replies[-1]] if replies else None
        if reply and "reasoning_content" not in reply and "</think>" not in reply["content"]:
            with suppress(Unreadable):  # It is then reported as unused.
                reasoning = messages.read_reasoning(record["reasoning"], record.name("reasoning"))
                side.turns[replies[-1]] = messages.with_reasoning(reply, reasoning)
                record.read.add("reasoning")
    return side


def _example(sides: list[Side], metadata: dict[str, Any], needs_question: bool = False) -> Example | Dropped:
    """Cut each conversation after its last trained turn, and drop what would teach nothing."""
    if len(sides) == 2 and sides[0] == sides[1]:
        return Dropped.EQUAL_SIDES
    for number, side in enumerate(sides):
        if isinstance(side, Conversation):
            end = len(side.turns)
            while end and not side.is_trained(end - 1):
                end -= 1
            if not end:
                return Dropped.NO_REPLY
            if (needs_question or len(sides) == 2) and not _asks(side.turns[: side.given]):
                return Dropped.NO_QUESTION
            sides[number] = side if end == len(side.turns) else side._replace(turns=side.turns[:end])
    return Example(sides, metadata)


def _label(value: Any) -> bool:
    if (label := TRUTH.get(str(value).strip().lower())) is None:
        raise Unreadable(f"'label' should be true or false, not {value!r:.60}")
    return label


def _margin(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(margin := float(value)):
            return margin
    raise Unreadable(f"'margin' should be a number, not {value!r:.60}")


def _asks(turns: list[Turn]) -> bool:
    return bool(turns) and turns[-1]["role"] in ("user", "tool")


def _end_of_shared_words(*texts: str) -> int:
    end = len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)
    while end and (texts[0][end - 1].isspace() or any(text[end : end + 1].isalnum() for text in texts)):
        end -= 1
    return end
