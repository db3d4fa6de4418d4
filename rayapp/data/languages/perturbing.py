"""Perturbs the sentences of a piece of input. The result does not depend on where the pieces are cut."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.languages import hops
from rayapp.data.languages.rules import language
from rayapp.data.permutation import key_of
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.pieces import Piece, RecordChunks
from rayapp.data.read.sentences import Sentence, sentences_in
from rayapp.data.tokenize.encoders import Encode
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError, brief

# Placing markers takes time with the square of a sentence's words.
MAX_WORDS = 10_000

State = dict[str, Any]
"""The state of a NumPy generator."""


class Perturbed(NamedTuple):
    file: int
    line: int
    text: str
    ids: list[int]
    affected: bool


class _Parsed(NamedTuple):
    text: str
    hopped: hops.Hopped | None


def sentence_batches(piece: Piece, observe: Callable[[Sentence], None] = lambda _: None) -> RecordChunks:
    """`observe` sees each sentence of a hop language, including those that are dropped."""
    reading, chosen = piece.reading, language(str(piece.reading.perturbation))

    def parse(whole_lines: bool, record: Any) -> list[_Parsed]:
        sentences = sentences_in(record, reading.column, whole_lines, needs_tags=not chosen.rule)
        if chosen.rule:
            return [_Parsed(one.text, None) for one in sentences]
        if any(len(one.words) > MAX_WORDS for one in sentences):
            raise Unreadable(f"this sentence is past the limit of {MAX_WORDS:,} words")
        for one in sentences:
            observe(one)
        hopped = ((one.text, hops.hop(one.words, chosen.tokens_hopped is None)) for one in sentences)
        return [_Parsed(text, made) for text, made in hopped if made]

    return RecordChunks(
        piece,
        lambda span: functools.partial(parse, reading.by_line(span.file)),
        lambda parsed: sum(len(one.text) for one in parsed),
    )


def sentence_lengths(piece: Piece, encode: Encode) -> np.ndarray:
    texts = ([one.text for read in values for one in read] for values, *_ in sentence_batches(piece))
    lengths = [encode(some).lengths for some in texts if some]
    return np.concatenate([np.zeros(0, np.int32), *lengths], dtype=np.int32)


def running_states(name: str, lengths: list[np.ndarray]) -> Iterator[State]:
    """Yields the generator's state before each piece and after the last. Draws depend only on lengths."""
    chosen = language(name)
    assert chosen.rule
    generator = np.random.default_rng(chosen.running_seed)
    for of_piece in lengths:
        yield dict(generator.bit_generator.state)
        for length in of_piece.tolist():
            chosen.rule([0] * length, generator, [0])
    yield dict(generator.bit_generator.state)


class Perturber:
    def __init__(self, piece: Piece, tokenizer: StoredTokenizer, encode: Encode, state: State | None) -> None:
        assert piece.reading.perturbation
        self._piece, self._name, self._encode = piece, piece.reading.perturbation, encode
        self._language, self._vocab_size = language(self._name), tokenizer.vocab_size
        self._markers = [dict(tokenizer.markers)[marker] for marker in self._language.markers]
        if self._language.running_seed is None:  # Only a user's function draws from these.
            self._generators = [np.random.default_rng(key_of(s.file.size, s.start)) for s in piece.spans]
        else:
            running = np.random.default_rng(self._language.running_seed)
            running.bit_generator.state = state or running.bit_generator.state
            self._generators = [running] * len(piece.spans)

    def __call__(self, values: list[list[_Parsed]], files: list[int], lines: list[int]) -> list[Perturbed]:
        """Perturbs a batch, and returns the sentences that are kept."""
        rule, kept = self._language.rule, []
        records = zip(files, lines, values, strict=True)
        located = [(file, line, one) for file, line, parsed in records for one in parsed]
        texts = [text for *_, one in located for text in (one.hopped.texts if one.hopped else [one.text])]
        encoded = self._encoded(texts)
        for file, line, (text, hopped) in located:
            if hopped:
                pieces = [next(encoded) for _ in hopped.texts]
                markers = [self._markers[number] for number in hopped.markers]
                ids = hops.with_markers(pieces, markers, self._language.tokens_hopped or 0)
            else:
                ids = self._apply_rule(next(encoded), file, line)
            marked = sum(map(ids.count, self._markers))
            if len(ids) - marked > 1 and len(ids) <= self._language.longest:
                kept.append(Perturbed(file, line, text, ids, bool(rule or marked)))
        return kept

    def _encoded(self, texts: list[str]) -> Iterator[list[int]]:
        if texts:
            ids, lengths = self._encode(texts)
            listed, edges = ids.tolist(), itertools.accumulate(lengths.tolist(), initial=0)
            yield from (listed[start:end] for start, end in itertools.pairwise(edges))

    def _apply_rule(self, ids: list[int], file: int, line: int) -> list[int]:
        assert self._language.rule
        arguments = ids, self._generators[file], self._markers
        if ":" not in self._name:
            return self._language.rule(*arguments) or []
        try:
            made = self._language.rule(*arguments)
            made = [] if made is None else list(map(operator.index, made))
            if made and not 0 <= min(made) <= max(made) < self._vocab_size:
                raise ValueError(f"it gave an id outside the vocabulary of {self._vocab_size:,}")
        except Exception as error:  # The user's code.
            where = self._piece.spans[file].place(line)
            raise UserError(f"{where}: the perturbation {self._name} failed: {brief(error)}") from None
        return made
