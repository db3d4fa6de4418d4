"""Read a piece as curation sees it: one text for each record, in the order in which they are tokenized."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rayapp.data.chat.examples import Example, parse_record
from rayapp.data.chat.turns import Conversation, Side
from rayapp.data.curate.words import Words
from rayapp.data.read.field_paths import first_steps, json_or_itself, value_at
from rayapp.data.read.pieces import Piece, RecordChunks
from rayapp.data.read.reader import ExampleOptions

# The arrays of so many characters stay in a processor's cache.
_BATCH_CHARS = 1 << 18


@dataclass(slots=True)
class Document:
    text: str
    """What the rules judge: the text after rewriting, or a conversation's turns without the system's."""
    content: str
    """All that is trained on. Exact copies have the same."""
    original: str
    """The content before rewriting."""
    split_by: str
    """Documents in which this is equal are held out together."""
    record: Any = None
    """As it was read, if records were asked for."""
    examples: int = 1
    label: str = ""
    """Examples with different labels, and prompts with different answers, are no copies of each other."""
    instructions: str = ""
    """A conversation's system turns."""


class Batch:
    def __init__(self, piece: Piece, documents: list[Document], files: list[int], lines: list[int]) -> None:
        self.piece, self.documents, self.files, self.lines = piece, documents, files, lines
        self.texts = [one.text for one in documents]

    @functools.cached_property
    def words(self) -> Words:
        return Words(self.texts)

    @functools.cached_property
    def text_lines(self) -> list[list[str]]:
        """Each text's lines that are not blank, without their outer spaces."""
        return [list(filter(None, map(str.strip, text.splitlines()))) for text in self.texts]

    def place(self, index: int) -> str:
        return self.piece.spans[self.files[index]].place(self.lines[index])

    def record(self, index: int, kept: bool = True) -> dict[str, Any]:
        """A document's record with its text rewritten. One that is not `kept` is only redacted."""
        piece, document = self.piece, self.documents[index]
        record = document.record
        if piece.reading.examples:
            only_field = "text" if piece.reading.examples.records == "conversations" else "prompt"
            record = piece.rewriting.redacted(record)
            return (
                record
                if isinstance(record, dict)
                else {"messages" if isinstance(record, list) else only_field: record}
            )
        text = document.text if kept else piece.rewriting.redacted(document.original)
        if not isinstance(record, dict):
            return {"text": text}
        return record if text == document.original else _with_text(record, piece.reading.column, text)


class Batches:
    """Iterates over a piece's batches. Afterwards, `chunks` knows what was skipped."""

    def __init__(self, piece: Piece, with_records: bool) -> None:
        self._piece, reading = piece, piece.reading
        self._with_records = with_records and not reading.examples
        piece = replace(piece, reading=replace(reading, with_records=self._with_records))
        self.chunks = RecordChunks(
            piece, lambda _: self._example if reading.examples else None, _size, _BATCH_CHARS
        )

    def __iter__(self) -> Iterator[Batch]:
        for values, files, lines in self.chunks:
            yield Batch(
                self._piece,
                values if self._piece.reading.examples else list(map(self._text, values)),
                files,
                lines,
            )

    def _text(self, value: Any) -> Document:
        original, record = value if self._with_records else (value, None)
        text = self._piece.rewriting.text(original)
        return Document(text, text, original, original, record)

    def _example(self, record: Any) -> Document:
        options, rewriting = self._piece.reading.examples, self._piece.rewriting
        assert options
        document = _as_document(record, options)
        if (redacted := rewriting.redacted(record)) is record:
            return document
        own = {"original": document.original, "split_by": document.split_by, "record": record}
        return replace(_as_document(redacted, options), **own)


def _size(value: Document | tuple[str, Any] | str) -> int:
    return len(
        value.content if isinstance(value, Document) else value if isinstance(value, str) else value[0]
    )


def _as_document(record: Any, options: ExampleOptions) -> Document:
    parsed = parse_record(record, options)
    examples = [one.example for one in parsed if isinstance(one.example, Example)]
    sides = [side for one in examples for side in one.sides]
    turns: list[tuple[str, str]] = []
    for own in map(_turns, sides):  # The sides of a pair share their prompt.
        earlier = set(turns)
        turns += (one for one in own if one not in earlier)
    label = str([one.metadata["label"] for one in examples]) if options.records == "labelled" else ""
    if options.records == "prompts":
        answers = dict.fromkeys(["answer", *(field for field, _ in options.answers)])
        label = str([value_at(one.metadata["record"], field) for one in examples for field in answers])
    content = json.dumps([sides, label], sort_keys=True, default=str)
    prompt = _prompt(sides[0]) if sides and options.records != "conversations" else ""
    text, instructions = (
        "\n\n".join(one for role, one in turns if (role == "system") == system) for system in (False, True)
    )
    return Document(text, content, content, prompt or content, record, len(parsed), label, instructions)


def _turns(side: Side) -> list[tuple[str, str]]:
    if not isinstance(side, Conversation):
        return [("", text) for text in side.texts() if text]
    parts = (
        (one["role"], one.get(key))
        for one in side.turns
        for key in ("reasoning_content", "content", "tool_calls")
    )
    return [
        (role, part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str))
        for role, part in parts
        if part
    ]


def _prompt(side: Side) -> str:
    if not isinstance(side, Conversation):
        return side.prompt
    end = next(filter(side.is_trained, range(len(side.turns))), len(side.turns))
    return "\n".join(one.get("content", "") for one in side.turns[:end])


def _with_text(holder: Any, path: str, text: str) -> Any:
    """A copy of a record with another text in the field that `path` leads to."""
    if isinstance(holder, str):  # A table's cell holds JSON as text.
        return json.dumps(_with_text(json_or_itself(holder), path, text), ensure_ascii=False)
    steps: Sequence[tuple[Any, str | None]]
    if isinstance(holder, list):
        index, _, rest = path.partition(".")
        steps = [(int(index), rest or None)]
    else:
        steps = [step for step in first_steps(holder, path) if holder[step[0]] is not None]
    (key, below), copy = steps[0], holder.copy()
    copy[key] = text if below is None else _with_text(holder[key], below, text)
    return copy
