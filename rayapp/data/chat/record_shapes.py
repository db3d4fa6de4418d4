"""The built-in record shapes. Each is a function that rewrites a record to the standard fields.

The standard fields are those of `columns` in docs/conversations.md. To add a shape, write a function with
`@shape` that leaves other records alone. If the shape only names fields differently, add to `ALIASES`.
"""

import re
from collections.abc import Callable
from typing import Any

from rayapp.data.chat.fields import QUESTION_KEYS, RecordFields
from rayapp.data.chat.turns import REASONING, Turn, decoded, list_of, objects_of, turn
from rayapp.data.read.field_paths import folded, value_at
from rayapp.data.read.formats import MAX_RECORD_CHARS, Unreadable
from rayapp.data.read.reader import ExampleOptions
from rayapp.data.read.squad import is_question, read_question

ALIASES = {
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
_REPLY_KEYS = {"output", "completion", "chosen", "answer"}
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.DOTALL
)
# Some records say in a reasoning field whether, or how hard, their model reasoned.
_SETTING = re.compile(r"\s*(on|off|true|false|none|low|medium|high)?\s*", re.IGNORECASE)

Shape = Callable[[RecordFields], None]
_SHAPES: list[Shape] = []


def shape(rewrite: Shape) -> Shape:
    """Register a shape. Shapes are applied in the order of this file."""
    _SHAPES.append(rewrite)
    return rewrite


def standard_fields(record: dict[str, Any], options: ExampleOptions) -> RecordFields:
    fields = RecordFields(record, options)
    for rewrite in _SHAPES:
        rewrite(fields)
    return fields


@shape
def generated(record: RecordFields) -> None:
    """What `generate` writes still has its input's fields, such as a label or reasoning, which are not about its reply."""
    if not record.has("prompt", "completion", "completions", "finish_reasons"):
        return
    if record.options.records == "prompts":  # Rewards compare with the input's answer.
        unwanted = {"completion", "chosen", "rejected", "completions", "finish_reasons"}
    else:
        wanted = {"prompt", "tools", "completion", "chosen", "rejected", *record.options.carried}
        unwanted = record.keys() - wanted - ({"system"} if record.are_text("prompt") else set())
    for key in unwanted & record.keys() - record.names.keys():
        del record[key]
    record.alias("original_completion", "completion")
    record.read.update(record)


@shape
def squad(record: RecordFields) -> None:
    if is_question(record) and record.lacks(*_REPLY_KEYS):
        record.question = question = read_question(record)
        del record["context"], record["question"]
        record.update(prompt=question.prompt(), completion=question.reply)
        record.read |= {"answers", "plausible_answers", "title"}


@shape
def aliases(record: RecordFields) -> None:
    for theirs in [name for name in ALIASES if name in record]:
        ours, value = ALIASES[theirs], record[theirs]
        if ours == "reasoning" and not isinstance(value, list | dict) and _SETTING.fullmatch(str(value)):
            del record[theirs]
        record.alias(theirs, ours)


@shape
def openai_functions(record: RecordFields) -> None:
    if "functions" in record and isinstance(value_at(record["functions"], "0.name"), str):
        record.alias("functions", "tools")


@shape
def messages_in_a_table_cell(record: RecordFields) -> None:
    for key in "prompt", "context", "completion", "chosen", "rejected":
        if key in record and isinstance(record[key], str) and _MESSAGES_AS_TEXT.match(record[key]):
            record[key] = list_of(record[key], record.name(key))


@shape
def context(record: RecordFields) -> None:
    """Dolly's context is an input, and ColossalChat's is the turns before a pair."""
    if "context" in record:
        record.alias("context", "input" if isinstance(record["context"], str) else "prompt")


@shape
def input_as_question(record: RecordFields) -> None:
    """An input without an instruction. In OpenAI's preference format, it holds messages and tools."""
    if "input" not in record or not record.lacks(*QUESTION_KEYS) or record.lacks(*_REPLY_KEYS):
        return
    given, name = record["input"], record.name("input")
    if isinstance(given, str) and isinstance(record.get("chosen"), list) and _MESSAGES_AS_TEXT.match(given):
        given = record["input"] = decoded(given, name)
    if not (isinstance(given, dict) and "messages" in given):
        return record.alias("input", "instruction" if isinstance(given, str) else "prompt")
    for key, value in record.pop("input").items():
        if (ours := {"messages": "prompt", "tools": "tools"}.get(key)) and ours not in record:
            record[ours], record.names[ours] = value, f"{name}.{key}"
        else:
            record.passed_over[f"{name}.{key}"] = value


@shape
def gsm8k(record: RecordFields) -> None:
    if "instruction" in record and "answer" in record:
        record.alias("answer", "output")


@shape
def anthropic_hh(record: RecordFields) -> None:
    sides = "chosen", "rejected"
    if "chosen" in record and record.are_text(*sides) and record.lacks(*QUESTION_KEYS):
        texts = [record[key] for key in sides]
        if all(text.startswith("\n\nHuman: ") for text in texts):
            record.update(zip(sides, map(_hh_turns, texts), strict=True))


def _hh_turns(text: str) -> list[Turn]:
    _, *parts = re.split(r"\n\n(Human|Assistant):", text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(turn, roles, map(str.strip, parts[1::2])))


@shape
def verl(record: RecordFields) -> None:
    truth = value_at(record["reward_model"], "ground_truth") if "reward_model" in record else None
    if truth is not None and "answer" not in record:
        record["answer"] = truth
        record.read.add("answer")


def split_instances(record: dict[str, Any], options: ExampleOptions) -> list[dict[str, Any]]:
    """Split a Self-Instruct record, which has several inputs and outputs, into one record for each."""
    keys = {folded(key): key for key, one in record.items() if one is not None}
    if not ((key := keys.get("instances")) and str(record[key]).lstrip().startswith(("[", "{"))):
        return [record]
    named = {folded(theirs or ours).partition(".")[0] for ours, theirs in options.columns}
    asks = "instruction" in keys or dict(options.columns).get("instruction")
    if "instances" in named or not asks or keys.keys() & {*_REPLY_KEYS, "response"}:
        return [record]
    instances = objects_of(record[key], key)
    shared = {name: one for name, one in record.items() if name != key}
    if not all(isinstance(one, dict) for one in instances):
        raise Unreadable(f"{key!r} should hold objects with 'input' and 'output', not {instances!r:.60}")
    if len(instances) * len(str(shared)) > MAX_RECORD_CHARS:
        size = f"over {MAX_RECORD_CHARS:,} characters"
        raise Unreadable(f"repeated for its {len(instances):,} instances, this record is {size}")
    return [shared | one for one in instances]
