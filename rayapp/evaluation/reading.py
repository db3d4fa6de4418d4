"""Reading an evaluation's files with the reader of training data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp.data.chat.examples import Example, is_plain_text, parse_record
from rayapp.data.chat.turns import Side
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.field_paths import value_at
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.reader import ExampleOptions, ReadOptions, Span, SpanReader
from rayapp.errors import UserError

# It is all held in memory, and scoring this much takes a GPU hours.
MAX_CHARS = 256 << 20
_CONVERSATIONS = ExampleOptions("conversations", objective="perplexity")
_AS_CONVERSATIONS = ReadOptions(examples=_CONVERSATIONS)


def read_records(
    files: Sequence[InputFile], reading: ReadOptions, interpret: Callable[[Any], Any] | None = None
) -> Iterator[tuple[InputFile, int, Any]]:
    """Yield each record with its file and line."""
    chars = 0
    too_much = UserError(f"An evaluation takes up to {MAX_CHARS >> 20} MiB of text. Give it a sample.")
    if sum(file.size for file in files) > MAX_CHARS:
        raise too_much
    for file in files:
        if file.format == "megatron":
            raise UserError(f"{file.name} holds Megatron's tokens, and an evaluation reads text.")
        before = chars
        for line, value in SpanReader(Span(file, file.size), replace(reading, may_skip=False), interpret):
            if (chars := chars + 1 + sum(map(len, texts_in(value)))) > MAX_CHARS:
                raise too_much
            yield file, line, value
        if chars == before:
            raise UserError(f"{file.name} holds nothing to evaluate on.")


def read_texts(files: Sequence[InputFile], column: str) -> Iterator[tuple[str, str | Side]]:
    """Each text or conversation, with its file's name. A file's first record decides which it holds."""
    kinds = [column == "text" and _holds_conversations(file) for file in files]
    for of_conversations, same in itertools.groupby(zip(files, kinds, strict=True), lambda pair: pair[1]):
        own = [file for file, _ in same]
        if not of_conversations:
            yield from ((file.name, text) for file, _, text in read_records(own, ReadOptions(column=column)))
            continue
        for file, _, sides in read_records(own, _AS_CONVERSATIONS, _sides):
            yield from ((file.name, side) for side in sides)


def _sides(record: Any) -> list[Side]:
    examples = (one.example for one in parse_record(record, _CONVERSATIONS))
    return [one.sides[0] for one in examples if isinstance(one, Example)]


def _holds_conversations(file: InputFile) -> bool:
    if file.format in ("text", "megatron"):
        return False
    with suppress(UserError, Unreadable):  # Reading it as text then names the cause.
        for _, record in SpanReader(Span(file, file.size), _AS_CONVERSATIONS):
            has_text = isinstance(record, dict) and value_at(record, "text") is not None
            return not (has_text or is_plain_text(record, _CONVERSATIONS)) and bool(
                parse_record(record, _CONVERSATIONS)
            )
    return False
