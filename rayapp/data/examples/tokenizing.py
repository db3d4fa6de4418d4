"""A piece of input as the examples of a shard."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rayapp.data import shards
from rayapp.data.chat.encoding import TRAINED, SideEncoder
from rayapp.data.chat.shapes import Dropped, Raw, Shaping, lacks_a_column, question_in, read_examples
from rayapp.data.chat.spans import Marked, Remark
from rayapp.data.encoders import Encode
from rayapp.data.examples.records import WORD, to_bytes
from rayapp.data.squad import Question

RULES = 1
"""Part of a shard's name. It must change whenever the same record would give other tokens."""


class MarkedExample(NamedTuple):
    sides: list[Marked]
    facts: dict[str, Any]
    remarks: int
    question: Question | None = None


def characters(marked: list[MarkedExample | Dropped]) -> int:
    return sum(len(side.text) for one in marked if not isinstance(one, Dropped) for side in one.sides)


class Examples:
    def __init__(self, encoder: SideEncoder, shaping: Shaping) -> None:
        self._encoder, self._shaping = encoder, shaping

    def mark(self, record: Any) -> list[MarkedExample | Dropped]:
        # A reward model is read at the last token of all that the template writes, as transformers reads it.
        whole = self._shaping.objective == "reward"
        remarks = Remark.COLUMN if lacks_a_column(record, self._shaping) else 0
        question = question_in(record, self._shaping) if self._shaping.question_tokens else None
        return [
            one
            if isinstance(one, Dropped)
            else MarkedExample(
                [self._encoder.mark(side, whole) for side in one.sides], one.facts, remarks, question
            )
            for one in read_examples(record, self._shaping)
        ]

    def encode(
        self, marked: list[tuple[int, int, MarkedExample | Dropped]], encode: Encode
    ) -> tuple[bytes, np.ndarray]:
        """From file, line and example, the words and a table whose starts count from them."""
        texts = [side for *_, one in marked if not isinstance(one, Dropped) for side in one.sides]
        encoded: Iterator[np.ndarray] = iter(self._encoder.encode(texts, encode))
        contents, entries, start = [], [], 0
        for file, line, example in marked:
            if not isinstance(example, Dropped):
                sides = [next(encoded) for _ in example.sides]
                if example.question and (shorter := self._shortened(example.question, len(sides[0]))):
                    sides, example = shorter, example._replace(remarks=example.remarks | Remark.PASSAGE)
                example = self._unusable(sides) or example
            if isinstance(example, Dropped):
                entries.append((start, line, file, 0, 0, 0, 0, 0, int(example), 0))
                continue
            contents.append(to_bytes(sides, example.facts))
            words, (key, needs) = len(contents[-1]) // WORD.itemsize, self._key_and_need(sides)
            lengths = len(sides[0]), len(sides[1]) if len(sides) > 1 else 0
            remarks = example.remarks | example.sides[0].remarks | example.sides[-1].remarks
            entries.append((start, line, file, words, key, *lengths, needs, 0, remarks))
            start += words
        return b"".join(contents), np.array(entries, shards.EXAMPLE)

    def _shortened(self, question: Question, tokens: int) -> list[np.ndarray] | None:
        """Cut from the right, it would lose what it asks."""

        def encode(one: Question) -> list[np.ndarray]:
            return self._encoder.encode([self._encoder.mark(Raw(one.prompt(), one.reply))])

        most = self._shaping.question_tokens or tokens
        shorter = question.shortened(lambda one: len(encode(one)[0]), most) if tokens > most else None
        return encode(shorter) if shorter else None

    def _unusable(self, sides: list[np.ndarray]) -> Dropped | None:
        if len(sides) == 2 and np.array_equal(sides[0], sides[1]):
            return Dropped.EQUAL_SIDES
        if self._shaping.objective != "grpo" and not all(
            len(side) and side.max() >= TRAINED for side in sides
        ):
            return Dropped.NO_REPLY
        return None

    def _key_and_need(self, sides: list[np.ndarray]) -> tuple[int, int]:
        """What decides whether it is held out, and the fewest tokens with which it teaches anything."""
        objective, first = self._shaping.objective, sides[0]
        if objective == "grpo":
            return xxhash.xxh3_64_intdigest(first.data), len(first)
        prompts = [int((side >= TRAINED).argmax()) for side in sides]
        if objective == "sft":
            return xxhash.xxh3_64_intdigest(first.data), prompts[0] + 1
        key, needs = xxhash.xxh3_64_intdigest(first[: min(prompts)].data), max(prompts) + 1
        if objective == "reward":
            return key, max(map(len, sides))
        if objective == "dpo":
            shorter = min(map(len, sides))
            differences = np.flatnonzero(first[:shorter] != sides[1][:shorter])
            needs = max(needs, int(differences[0] if len(differences) else shorter) + 1)
        return key, needs
