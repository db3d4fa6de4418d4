"""Tokenizes one piece of JSON Lines, as Megatron does, into a part of each key's .bin file."""

import functools
import itertools
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from rayapp.data.prepare.tasks import ShardTask
from rayapp.data.read.field_paths import value_at
from rayapp.data.read.formats import Unreadable, found_names, read_ids, text_of
from rayapp.data.read.pieces import RecordChunks
from rayapp.data.shards.megatron_files import dtype_for
from rayapp.data.tokenize.encoders import Encode, Encoded, reference
from rayapp.errors import UserError

# Megatron passes Punkt this many characters at a time, so a sentence ends there.
_PUNKT_CHARS = 1_000_000


class Punkt(NamedTuple):
    language: str
    keep_space: bool

    def split(self, text: str) -> list[str]:
        splitter, sentences = _splitter(self.language), []
        for chunk in (text[start : start + _PUNKT_CHARS] for start in range(0, len(text), _PUNKT_CHARS)):
            spans = list(splitter.span_tokenize(chunk))
            if self.keep_space and spans:
                spans = list(itertools.pairwise([*(start for start, _ in spans), spans[-1][1]]))
            sentences += [chunk[start:end] for start, end in spans]
        return sentences


@functools.cache
def _splitter(language: str) -> Any:
    try:
        from nltk.tokenize import PunktTokenizer

        return PunktTokenizer(language)
    except (ImportError, LookupError):
        raise UserError(
            f"--split-sentences needs NLTK and its data for {language} on every node. Install rayapp with its "
            "[sentences] extra, and run: python -m nltk.downloader punkt_tab"
        ) from None


class Settings(NamedTuple):
    keys: tuple[str, ...]
    append_eod: bool
    add_special_tokens: bool
    """Whether each sequence gets the tokenizer's own BOS and the like."""
    parse_special_tokens: bool
    """Whether the spelling of a special token in a text becomes that token."""
    punkt: Punkt | None


class Counts(NamedTuple):
    """What the .idx file says about some documents."""

    lengths: np.ndarray
    """The number of tokens in each sequence."""
    sequences: np.ndarray
    """The number of sequences in each document."""

    @classmethod
    def joined(cls, parts: Sequence["Counts"]) -> "Counts":
        empty = cls(np.zeros(0, np.int32), np.zeros(0, np.int32))
        return cls(*(np.concatenate(arrays, dtype=np.int32) for arrays in zip(empty, *parts, strict=True)))


def write_piece(
    settings: Settings, task: ShardTask, encode: Encode, files: Sequence[IO[bytes]]
) -> list[Counts]:
    """`files` and the result have one item for each key."""
    counts: list[list[Counts]] = [[] for _ in files]
    chunks = RecordChunks(task.piece, lambda _: functools.partial(_texts, settings, task), _characters)
    for records, *_ in chunks:
        for file, own, documents in zip(files, counts, zip(*records, strict=True), strict=True):
            ids, lengths = _encode(list(itertools.chain(*documents)), settings, task, encode)
            owners = np.repeat(np.arange(len(documents)), list(map(len, documents)))[lengths > 0]
            lengths, sequences = lengths[lengths > 0], np.bincount(owners, minlength=len(documents))
            if settings.append_eod:
                lasts = np.cumsum(sequences)[sequences > 0] - 1
                ids = np.insert(ids, np.cumsum(lengths)[lasts], task.tokenizer.end_id)
                lengths[lasts] += 1
            file.write(ids.astype(dtype_for(task.tokenizer.vocab_size)).tobytes())
            own.append(Counts(lengths, sequences))
    return list(map(Counts.joined, counts))


def _characters(record: list[list[Any]]) -> int:
    return sum(map(len, itertools.chain(*record)))


def _texts(settings: Settings, task: ShardTask, record: Any) -> list[list[Any]]:
    """Returns each key's sequences, as text or as the null tokenizer's ids."""
    of_keys = []
    for key in settings.keys:
        value = value_at(record, key) if "." in key else None
        if not isinstance(record, dict) or (key not in record and value is None):
            found = found_names(record if isinstance(record, dict) else ())
            raise Unreadable(f"there is no key {key!r} {found}. Name the right one with --json-keys")
        value = record.get(key, value)
        given = value if isinstance(value, list) else [value]
        texts: list[Any] = [one if type(one) is str else text_of(one, key) for one in given]
        if settings.punkt:
            texts = [sentence for text in texts for sentence in settings.punkt.split(text)]
        if task.tokenizer.decimal:
            texts = [read_ids(task.tokenizer.vocab_size, text) for text in texts]
        of_keys.append(texts)
    return of_keys


def _encode(texts: list[Any], settings: Settings, task: ShardTask, encode: Encode) -> Encoded:
    if task.tokenizer.decimal or not texts:
        return Encoded.joined(texts)
    exact, encoded = reference(task.tokenizer, task.tokens_folder), encode(texts)
    spelling = [
        n for n, text in enumerate(texts) if settings.parse_special_tokens and exact.spells_special(text)
    ]
    before, after = exact.wrapping() if settings.add_special_tokens else ([], [])
    if not (spelling or before or after):
        return encoded
    each: list[Any] = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
    for place in spelling:
        each[place] = exact.as_spelled(texts[place])
    ids = Encoded.joined([part for one in each for part in (before, one, after) if len(part)]).ids
    return Encoded(ids, np.array(list(map(len, each))) + len(before) + len(after))
