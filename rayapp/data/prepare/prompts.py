"""Check and tokenize the prompts that `generate` will complete, and put them where any worker can read a few."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.chat.examples import Dropped, as_record, is_plain_text, parse_record
from rayapp.data.chat.record_shapes import split_instances
from rayapp.data.chat.reply_spans import LeftOut
from rayapp.data.chat.turns import Conversation, RawText, Side, Turn, turn
from rayapp.data.read.formats import BadRecord, Unreadable
from rayapp.data.read.pieces import Piece
from rayapp.data.read.reader import ExampleOptions, SpanReader
from rayapp.data.read.writing import as_json
from rayapp.data.tokenize.chat_encoding import ChatEncoder


class Prompt(NamedTuple):
    record: dict[str, Any]
    """As the input has it."""
    for_rewards: dict[str, Any]
    """The fields that rewards get besides, such as `answer`."""
    prompt: str | list[Turn]
    tools: list[Any] | None
    ids: list[int]


class StagedPiece(NamedTuple):
    number: int
    offsets: np.ndarray
    """Where each prompt begins in the piece's file, and where the last one ends."""
    digest: str
    notes: Counter[str]
    """Counts by kind, which a field's name may follow after a colon."""
    first_skipped: str


class PromptReader:
    def __init__(self, encoder: ChatEncoder, options: ExampleOptions, max_tokens: int) -> None:
        self._encoder, self._options, self._max_tokens = encoder, options, max_tokens
        self.notes: Counter[str] = Counter()

    def __call__(self, value: Any) -> list[Prompt]:
        """Raises `Unreadable`."""
        return list(map(self._prompt, split_instances(as_record(value, self._options), self._options)))

    def _prompt(self, record: dict[str, Any]) -> Prompt:
        options = self._options
        if is_plain_text(record, options):
            options = replace(options, columns=(*options.columns, ("prompt", "text")))
        (parsed,) = parse_record(record, options)
        if isinstance(parsed.example, Dropped) or not any(map(str.strip, parsed.example.sides[0].texts())):
            raise Unreadable("this record asks nothing")
        side = self._as_the_model_takes_it(parsed.example.sides[0])
        marked = self._encoder.mark(side)
        (ids,) = self._encoder.encode([marked])
        if len(ids) > self._max_tokens:
            raise Unreadable(
                f"this prompt has {len(ids):,} tokens, and the model's context leaves room for {self._max_tokens:,}"
            )
        self.notes.update(f"unread:{name[:60]}" for name in parsed.unused)
        self.notes.update(f"left out:{str(one.name).lower()}" for one in LeftOut(marked.left_out))
        self.notes["column"] += parsed.lacks_a_column
        whole = parsed.example.metadata["record"]
        for_rewards = {key: value for key, value in whole.items() if record.get(key) is not value}
        return Prompt(record, for_rewards, side[0], getattr(side, "tools", None), ids.tolist())

    def _as_the_model_takes_it(self, side: Side) -> Side:
        if self._options.chat:
            return Conversation([turn("user", side.prompt)], 1, None) if isinstance(side, RawText) else side
        if isinstance(side, RawText):
            return side
        if len(side.turns) > 1 or side.tools:
            raise Unreadable(
                "this prompt has several messages or tools, and the model only continues a text. "
                "Give --chat, and chat_template=chatml if it has no template"
            )
        return RawText(side.turns[0]["content"], None)


def stage(number: int, piece: Piece, reader: PromptReader, uri: str) -> StagedPiece:
    """Write the piece's prompts to `uri`, one a line."""
    offsets, digest, first_skipped = [0], xxhash.xxh3_128(), ""
    with storage.atomic_writer(uri) as file:
        for span in piece.spans:
            for record in SpanReader(span, piece.reading, reader):
                if isinstance(record, BadRecord):
                    reader.notes["skipped"] += 1
                    first_skipped = first_skipped or f"{span.place(record.line)}: {record.cause}"
                    continue
                for line in (as_json(prompt) + b"\n" for prompt in record[1]):
                    file.write(line)
                    digest.update(line)
                    offsets.append(offsets[-1] + len(line))
    return StagedPiece(number, np.array(offsets), digest.hexdigest(), reader.notes, first_skipped)


class Part(NamedTuple):
    """The prompts of one output file."""

    first: int
    """The place of its first prompt in the whole input."""
    prompts: int
    uri: str
    start: int
    end: int

    def read(self) -> list[Prompt]:
        lines = storage.read_bytes(self.uri, self.start, self.end).splitlines()
        return [Prompt(*json.loads(line)) for line in lines]


def parts_of(staged: dict[str, StagedPiece], size: int) -> Iterator[Part]:
    """`staged` has each piece by its file, in order."""
    first = 0
    for uri, piece in staged.items():
        for start in range(0, len(piece.offsets) - 1, size):
            own = piece.offsets[start : start + size + 1].tolist()
            yield Part(first, len(own) - 1, uri, own[0], own[-1])
            first += len(own) - 1
