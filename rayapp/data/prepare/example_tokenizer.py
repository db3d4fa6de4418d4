"""Tokenize records into the examples of a shard."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rayapp.data.chat.examples import Dropped, Parsed, parse_record
from rayapp.data.chat.reply_spans import LeftOut, MarkedText
from rayapp.data.chat.turns import RawText
from rayapp.data.read.reader import ExampleOptions
from rayapp.data.read.squad import Question
from rayapp.data.shards import shard_file
from rayapp.data.shards.sequences import WORD, to_bytes
from rayapp.data.tokenize.chat_encoding import TRAINED, ChatEncoder
from rayapp.data.tokenize.encoders import Encode

RULES = 2
"""Part of a shard's name. It must change whenever the same record would give other tokens."""
_MOST_NOTES = 200


class MarkedExample(NamedTuple):
    sides: list[MarkedText]
    metadata: dict[str, Any]
    left_out: int
    notes: set[str]
    dropped: Dropped | None = None
    question: Question | None = None


def characters(marked: list[MarkedExample]) -> int:
    return sum(len(side.text) for one in marked for side in one.sides)


class ExampleTokenizer:
    def __init__(self, encoder: ChatEncoder, options: ExampleOptions) -> None:
        self._encoder, self._options = encoder, options
        self.notes: Counter[str] = Counter()
        """Counts of the notes on all examples so far, for `describe_notes`."""

    def mark(self, record: Any) -> list[MarkedExample]:
        return list(map(self._mark, parse_record(record, self._options)))

    def encode(
        self, marked: list[tuple[int, int, MarkedExample]], encode: Encode
    ) -> tuple[bytes, np.ndarray]:
        """Encode (file, line, example) triples into words, and a table whose starts count from the first word."""
        texts = [side for *_, one in marked for side in one.sides]
        encoded: Iterator[np.ndarray] = iter(self._encoder.encode(texts, encode))
        contents, entries, start = [], [], 0
        for file, line, example in marked:
            for note in sorted(example.notes):  # Records whose keys are data could name any number of fields.
                if note in self.notes or ":" not in note or len(self.notes) < _MOST_NOTES:
                    self.notes[note] += 1
            sides, left_out = [next(encoded) for _ in example.sides], example.left_out
            if example.question and (shorter := self._shortened(example.question, len(sides[0]))):
                sides, left_out = shorter, left_out | LeftOut.PASSAGE
            if dropped := example.dropped or self._unusable(sides):
                entries.append((start, line, file, 0, 0, 0, 0, 0, int(dropped), 0))
                continue
            contents.append(to_bytes(sides, example.metadata))
            words, (key, needs) = len(contents[-1]) // WORD.itemsize, self._key_and_need(sides)
            lengths = len(sides[0]), len(sides[1]) if len(sides) > 1 else 0
            entries.append((start, line, file, words, key, *lengths, needs, 0, left_out))
            start += words
        return b"".join(contents), np.array(entries, shard_file.EXAMPLE)

    def _mark(self, parsed: Parsed) -> MarkedExample:
        kind, example = "unread" if parsed.has_prompt else "unread without prompt", parsed.example
        notes = {f"{kind}:{name[:60]}" for name in parsed.unused} | parsed.notes
        if isinstance(example, Dropped):
            return MarkedExample([], {}, 0, notes, example)
        sides, left_out = [], LeftOut.COLUMN if parsed.lacks_a_column else 0
        for side in example.sides:
            # A reward model is read at the last token of all that the template writes, as transformers reads it.
            sides.append(marked := self._encoder.mark(side, whole=self._options.records == "whole_pairs"))
            notes |= self._encoder.notes_on(side, marked)
            left_out |= marked.left_out
        if isinstance(example.sides[0], RawText) and self._encoder.replies and not parsed.question:
            notes.add("raw")
        question = parsed.question if self._options.question_tokens else None
        return MarkedExample(sides, example.metadata, left_out, notes, None, question)

    def _shortened(self, question: Question, tokens: int) -> list[np.ndarray] | None:
        """Shorten a SQuAD passage to fit. Cut from the right, the example would lose its question."""

        def encode(one: Question) -> list[np.ndarray]:
            return self._encoder.encode([self._encoder.mark(RawText(one.prompt(), one.reply))])

        most = self._options.question_tokens or tokens
        shorter = question.shortened(lambda one: len(encode(one)[0]), most) if tokens > most else None
        return encode(shorter) if shorter else None

    def _unusable(self, sides: list[np.ndarray]) -> Dropped | None:
        if len(sides) == 2 and np.array_equal(sides[0], sides[1]):
            return Dropped.EQUAL_SIDES
        has_replies = all(len(side) and side.max() >= TRAINED for side in sides)
        return None if has_replies or self._options.records == "prompts" else Dropped.NO_REPLY

    def _key_and_need(self, sides: list[np.ndarray]) -> tuple[int, int]:
        """The hash that decides whether it is held out, and the fewest tokens with which it teaches anything."""
        records, first = self._options.records, sides[0]
        if records == "prompts":
            return xxhash.xxh3_64_intdigest(first.data), len(first)
        prompts = [int((side >= TRAINED).argmax()) for side in sides]
        if records == "conversations":
            return xxhash.xxh3_64_intdigest(first.data), prompts[0] + 1
        key, needs = xxhash.xxh3_64_intdigest(first[: min(prompts)].data), max(prompts) + 1
        if records == "whole_pairs":
            return key, max(map(len, sides))
        if records == "pairs":
            shorter = min(map(len, sides))
            differences = np.flatnonzero(first[:shorter] != sides[1][:shorter])
            needs = max(needs, int(differences[0] if len(differences) else shorter) + 1)
        return key, needs
