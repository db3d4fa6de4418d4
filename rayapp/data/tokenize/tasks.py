"""The work of one task: a piece of input becomes one shard."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.chat.encoding import side_encoder
from rayapp.data.examples.records import WORD
from rayapp.data.examples.tokenizing import RULES, Examples, characters
from rayapp.data.languages.perturbing import (
    Perturber,
    State,
    running_states,
    sentence_batches,
    sentence_lengths,
)
from rayapp.data.languages.rules import language
from rayapp.data.read.decimal_ids import read_ids
from rayapp.data.read.fingerprints import unchanged
from rayapp.data.read.pieces import Piece
from rayapp.data.read.record_chunks import Batches
from rayapp.data.read.records import SpanReader
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard
from rayapp.data.tokenize.encoders import Encode, Encoded, with_fastest
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError

Map = Callable[..., Iterable[Any]]
"""A cluster's."""


@dataclass(frozen=True)
class ShardTask:
    piece: Piece
    tokenizer: StoredTokenizer
    tokens_folder: str
    earlier: tuple[str, ...] = ()
    """A digest of the pieces that a running generator has been through."""
    generator: State | None = None
    """Its state after them."""
    rebuilds: Shard | None = None
    """A begun run's shard. It keeps its name, and is written only if it comes out the same."""
    source: str = ""
    """Of that shard, for the message if it does not."""

    @functools.cached_property
    def shard_id(self) -> str:
        if self.rebuilds:
            return self.rebuilds.id
        if not self.piece.reading.shaping:
            return shard_file.new_id(*self._identity)
        chat = self.tokenizer.chat
        return shard_file.new_id(*self._identity, RULES, chat and astuple(chat))

    @property
    def unchecked_id(self) -> str:
        """The name that its text had in the format without checksums."""
        return storage.digest(shard_file.UNCHECKED_TEXT_FORMAT, *self._identity)

    @property
    def _identity(self) -> tuple[str, ...]:
        return self.piece.fingerprint, self.tokenizer.fingerprint, *self.earlier

    @property
    def examples(self) -> Examples:
        assert self.piece.reading.shaping
        return Examples(side_encoder(self.tokenizer, self.tokens_folder), self.piece.reading.shaping)

    @property
    def reads_ids(self) -> bool:
        return self.tokenizer.decimal or self.piece.spans[0].file.format == "ids"

    def batches(self) -> Batches:
        if self.piece.reading.shaping:
            return Batches(self.piece, lambda _: self.examples.mark, characters)
        if self.piece.reading.perturbation:
            return sentence_batches(self.piece)
        ids = functools.partial(read_ids, self.tokenizer.vocab_size) if self.reads_ids else None
        return Batches(self.piece, lambda _: ids)

    @property
    def uri(self) -> str:
        return storage.join(self.tokens_folder, shard_file.shard_name(self.shard_id))


def tasks_for(pieces: list[Piece], tokenizer: StoredTokenizer, tokens_folder: str) -> list[ShardTask]:
    """Of one split of one source."""
    name = pieces[0].reading.perturbation if pieces else None
    running, tasks, earlier = name and language(name).running_seed is not None, [], ""
    for piece in pieces:
        tasks.append(ShardTask(piece, tokenizer, tokens_folder, (earlier,) if earlier else ()))
        earlier = storage.digest(earlier, piece.fingerprint) if running else ""
    return tasks


def with_generators(tasks: list[ShardTask], map: Map) -> list[ShardTask]:
    """Of a split's first tasks. A running generator is taken through the lengths of all but the last's sentences."""
    if not (tasks and tasks[-1].earlier):
        return tasks
    lengths = dict(map(_lengths, list(enumerate(tasks[:-1])), [tasks[0].piece.spans[0].file.uri]))
    states = running_states(str(tasks[0].piece.reading.perturbation), [lengths[n] for n in sorted(lengths)])
    return [replace(task, generator=state) for task, state in zip(tasks, states, strict=True)]


@storage.patient
def _lengths(numbered: tuple[int, ShardTask]) -> tuple[int, np.ndarray]:
    number, task = numbered
    return number, with_fastest(
        task.tokenizer, task.tokens_folder, lambda _, encode: sentence_lengths(task.piece, encode)
    )


@storage.patient
def write_shard(task: ShardTask) -> tuple[str, shard_file.Footer]:
    return task.shard_id, with_fastest(
        task.tokenizer, task.tokens_folder, functools.partial(_write_with, task)
    )


def try_first_example(task: ShardTask) -> None:
    """A template that cannot render a source is found here, before a cluster is started for it."""
    if task.piece.reading.shaping:
        next(iter(SpanReader(task.piece.spans[0], task.piece.reading, task.examples.mark)), None)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A batch of examples is many small objects, which the garbage collector would walk again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_rarely()
def _write_with(task: ShardTask, backend: str, encode: Encode) -> shard_file.Footer:
    reading, batches = task.piece.reading, task.batches()
    examples = task.examples if reading.shaping else None
    perturb = Perturber(task.piece, task.tokenizer, encode, task.generator) if reading.perturbation else None
    dtype = WORD if examples else shard_file.token_dtype(task.tokenizer.vocab_size)
    with shard_file.shard_writer(task.uri, dtype, bool(examples)) as shard, unchanged(task.piece):
        for values, files, lines in batches:
            if examples:
                located = zip(files, lines, values, strict=True)
                shard.append(
                    *examples.encode(
                        [(file, line, one) for file, line, made in located for one in made], encode
                    )
                )
            elif not perturb:
                encoded = joined(values) if task.reads_ids else encode(values)
                shard.add(*_delimit(encoded, task.tokenizer), files, lines)
            elif kept := perturb(values, files, lines):
                files, lines, _, sentences, _ = map(list, zip(*kept, strict=True))
                shard.add(*_delimit(joined(sentences), task.tokenizer), files, lines)
        notes = dict(examples.notes) if examples else {}
        footer = shard.finish(batches.lines, batches.skipped, batches.first_skipped, backend, notes)
        if (old := task.rebuilds) and _content(old) != _content(footer):
            raise cannot_rebuild(f"shards of {task.source}", task.tokens_folder, task.uri)
        return footer


def _content(shard: Shard | shard_file.Footer) -> tuple[object, ...]:
    return shard.tokens, shard.documents, shard.skipped, shard.checksum


def cannot_rebuild(what: str, tokens_folder: str, uri: str, cause: str = "") -> UserError:
    """`uri` is the first of the lost files."""
    return UserError(
        f"{tokens_folder} no longer holds the {what} that this run began with: {uri} is missing or damaged, and "
        f"{cause or 'cannot be rebuilt from the input as it is now'}. Restore it, or choose another name to start afresh."
    )


def joined(sequences: list[Any]) -> Encoded:
    return Encoded(
        np.concatenate([np.zeros(0, np.int64), *sequences]), np.array(list(map(len, sequences)), np.int64)
    )


def _delimit(encoded: Encoded, tokenizer: StoredTokenizer) -> Encoded:
    """Put the tokenizer's prefix before each document and its end-of-text token after."""
    lengths = encoded.lengths + len(tokenizer.prefix_ids) + 1
    ends = np.cumsum(lengths)
    ids = np.empty(ends[-1], shard_file.token_dtype(tokenizer.vocab_size))
    is_text = np.ones(len(ids), bool)
    marks = [(ends - lengths + offset, token) for offset, token in enumerate(tokenizer.prefix_ids)]
    for positions, token in [*marks, (ends - 1, tokenizer.end_id)]:
        ids[positions], is_text[positions] = token, False
    ids[is_text] = encoded.ids
    return Encoded(ids, lengths)
