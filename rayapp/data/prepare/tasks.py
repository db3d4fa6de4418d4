"""The tokenizing task, which turns one piece of input into one shard."""

import functools
import gc
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.languages import perturbing
from rayapp.data.languages.rules import language
from rayapp.data.prepare.example_tokenizer import RULES, ExampleTokenizer, characters
from rayapp.data.read.fingerprints import unchanged
from rayapp.data.read.formats import read_ids
from rayapp.data.read.pieces import Piece, RecordChunks
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard
from rayapp.data.shards.sequences import WORD
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.data.tokenize.encoders import Encode, Encoded, with_fastest
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError

Map = Callable[..., Iterable[Any]]
"""A cluster's `map`."""
_CONTENT = operator.attrgetter("tokens", "documents", "skipped", "checksum")


@dataclass(frozen=True)
class ShardTask:
    piece: Piece
    tokenizer: StoredTokenizer
    tokens_folder: str
    earlier: tuple[str, ...] = ()
    """A digest of the pieces that a running generator has been through."""
    generator: perturbing.State | None = None
    """The generator's state after those pieces."""
    rebuilds: Shard | None = None
    """A begun run's shard. It keeps its name, and is written only if it comes out the same."""
    source: str = ""
    """The name of that shard's source, for the message if it comes out otherwise."""

    @functools.cached_property
    def shard_id(self) -> str:
        if self.rebuilds:
            return self.rebuilds.id
        chat = self.tokenizer.chat
        rules = (RULES, chat and astuple(chat)) if self.piece.reading.examples else ()
        return shard_file.new_id(*self._identity, *rules)

    @property
    def unchecked_id(self) -> str:
        """The id that this shard had in the format without checksums."""
        return storage.digest(shard_file.UNCHECKED_TEXT_FORMAT, *self._identity)

    @property
    def _identity(self) -> tuple[str, ...]:
        return self.piece.fingerprint, self.tokenizer.fingerprint, *self.earlier

    @property
    def examples(self) -> ExampleTokenizer:
        assert self.piece.reading.examples
        return ExampleTokenizer(chat_encoder(self.tokenizer, self.tokens_folder), self.piece.reading.examples)

    @property
    def reads_ids(self) -> bool:
        return self.tokenizer.decimal or self.piece.spans[0].file.format == "ids"

    def batches(self) -> RecordChunks:
        rewriting = self.piece.rewriting
        if self.piece.reading.examples:
            mark = self.examples.mark
            return RecordChunks(self.piece, lambda _: lambda one: mark(rewriting.redacted(one)), characters)
        if rewriting:
            return RecordChunks(self.piece, lambda _: rewriting.text)
        if self.piece.reading.perturbation:
            return perturbing.sentence_batches(self.piece)
        ids = functools.partial(read_ids, self.tokenizer.vocab_size) if self.reads_ids else None
        return RecordChunks(self.piece, lambda _: ids)

    def run(self, work: Callable[[str, Encode], Any]) -> Any:
        """Call `work` with the name and the encoder of the fastest tokenizer library that is correct."""
        return with_fastest(self.tokenizer, self.tokens_folder, work)

    @property
    def uri(self) -> str:
        return storage.join(self.tokens_folder, shard_file.shard_name(self.shard_id))


def tasks_for(pieces: list[Piece], tokenizer: StoredTokenizer, tokens_folder: str) -> list[ShardTask]:
    """The tasks for one split of one source."""
    name = pieces[0].reading.perturbation if pieces else None
    running, tasks, earlier = name and language(name).running_seed is not None, [], ""
    for piece in pieces:
        tasks.append(ShardTask(piece, tokenizer, tokens_folder, (earlier,) if earlier else ()))
        earlier = storage.digest(earlier, piece.fingerprint) if running else ""
    return tasks


def with_generators(tasks: list[ShardTask], map: Map) -> list[ShardTask]:
    """Give a split's first tasks the state of their language's running generator, from the sentences' lengths."""
    if not (tasks and tasks[-1].earlier):
        return tasks
    lengths = dict(map(_lengths, list(enumerate(tasks[:-1])), [tasks[0].piece.spans[0].file.uri]))
    name = str(tasks[0].piece.reading.perturbation)
    states = perturbing.running_states(name, [lengths[n] for n in sorted(lengths)])
    return [replace(task, generator=state) for task, state in zip(tasks, states, strict=True)]


@storage.retrying
def _lengths(numbered: tuple[int, ShardTask]) -> tuple[int, np.ndarray]:
    number, task = numbered
    return number, task.run(lambda _, encode: perturbing.sentence_lengths(task.piece, encode))


@storage.retrying
def write_shard(task: ShardTask) -> tuple[str, shard_file.Footer]:
    return task.shard_id, task.run(functools.partial(_write_with, task))


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Collect garbage rarely. A batch of examples is many small objects, which would be walked again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_rarely()
def _write_with(task: ShardTask, backend: str, encode: Encode) -> shard_file.Footer:
    piece, tokenizer, batches = task.piece, task.tokenizer, task.batches()
    examples = task.examples if piece.reading.examples else None
    perturb = piece.reading.perturbation and perturbing.Perturber(piece, tokenizer, encode, task.generator)
    dtype = WORD if examples else shard_file.token_dtype(tokenizer.vocab_size)
    with storage.atomic_writer(task.uri) as output, unchanged(piece):
        shard = shard_file.ShardWriter(output, shard_file.shard_name(task.shard_id), dtype, bool(examples))
        for values, files, lines in batches:
            if examples:
                records = zip(files, lines, values, strict=True)
                located = [(file, line, one) for file, line, made in records for one in made]
                shard.append(*examples.encode(located, encode))
            elif not perturb:
                encoded = Encoded.joined(values) if task.reads_ids else encode(values)
                shard.add(*_delimit(encoded, tokenizer), files, lines)
            elif kept := perturb(values, files, lines):
                files, lines, _, sentences, _ = map(list, zip(*kept, strict=True))
                shard.add(*_delimit(Encoded.joined(sentences), tokenizer), files, lines)
        notes = dict(examples.notes) if examples else {}
        notes |= {"filtered": batches.filtered} if batches.filtered else {}
        footer = shard.finish(batches.lines, batches.skipped, batches.first_skipped, backend, notes)
        if task.rebuilds and _CONTENT(task.rebuilds) != _CONTENT(footer):
            raise cannot_rebuild(f"shards of {task.source}", task.tokens_folder, task.uri)
        return footer


def cannot_rebuild(what: str, tokens_folder: str, uri: str, cause: str = "") -> UserError:
    """The error for a begun run's lost files. `uri` is the first of them."""
    return UserError(
        f"{tokens_folder} no longer holds the {what} that this run began with: {uri} is missing or damaged, and "
        f"{cause or 'cannot be rebuilt from the input as it is now'}. Restore it, or choose another name to start afresh."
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
