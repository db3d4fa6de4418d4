"""The work of one task: a piece of JSON Lines becomes a part of each key's .bin file."""

import functools
import itertools
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.chat.turns import text_of
from rayapp.data.megatron.files import dtype_for
from rayapp.data.read.decimal_ids import read_ids
from rayapp.data.read.field_paths import value_at
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.pieces import Piece
from rayapp.data.read.record_chunks import Batches
from rayapp.data.tokenize.encoders import Encode, Encoded, reference, with_fastest
from rayapp.data.tokenize.tasks import joined
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError

# Megatron hands Punkt this much at a time, and so ends a sentence there.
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
    tokenizer: StoredTokenizer
    folder: str
    keys: tuple[str, ...]
    append_eod: bool
    wrapped: bool
    """Whether each sequence gets the tokenizer's own BOS and the like."""
    spelled: bool
    """Whether the spelling of a special token is that token."""
    punkt: Punkt | None


class Part(NamedTuple):
    number: int
    piece: Piece
    settings: Settings


class Written(NamedTuple):
    uri: str
    lengths: np.ndarray
    sequences: np.ndarray
    """In each document."""


@storage.patient
def write_part(part: Part) -> tuple[int, list[Written]]:
    settings = part.settings
    return part.number, with_fastest(
        settings.tokenizer, settings.folder, functools.partial(_write_with, part)
    )


def _write_with(part: Part, backend: str, encode: Encode) -> list[Written]:
    settings, nothing = part.settings, np.zeros(0, np.int32)
    uris = [
        storage.join(settings.folder, f"{part.number}-{place}.bin") for place in range(len(settings.keys))
    ]
    counts = [[(nothing, nothing)] for _ in uris]
    interpret = functools.partial(_texts, settings)
    with ExitStack() as stack:
        files = [stack.enter_context(storage.atomic_writer(uri)) for uri in uris]
        for records, *_ in Batches(part.piece, lambda _: interpret, _characters):
            for file, own, documents in zip(files, counts, zip(*records, strict=True), strict=True):
                ids, lengths, sequences = _encode_documents(documents, settings, encode)
                file.write(ids.astype(dtype_for(settings.tokenizer.vocab_size)).tobytes())
                own.append((lengths.astype(np.int32), sequences.astype(np.int32)))
    return [
        Written(uri, *map(np.concatenate, zip(*own, strict=True)))
        for uri, own in zip(uris, counts, strict=True)
    ]


def _characters(record: list[list[Any]]) -> int:
    return sum(map(len, itertools.chain(*record)))


def _texts(settings: Settings, record: Any) -> list[list[Any]]:
    """For each key, its sequences: text, or the null tokenizer's ids."""
    of_keys = []
    for key in settings.keys:
        value = value_at(record, key) if "." in key else None
        if not isinstance(record, dict) or (key not in record and value is None):
            found = (
                ", ".join(repr(name[:40]) for name in list(record)[:12])
                if isinstance(record, dict)
                else "none"
            )
            raise Unreadable(f"there is no key {key!r} (found: {found}). Name the right one with --json-keys")
        value = record.get(key, value)
        given = value if isinstance(value, list) else [value]
        texts: list[Any] = [one if type(one) is str else text_of(one, key) for one in given]
        if settings.punkt:
            texts = [sentence for text in texts for sentence in settings.punkt.split(text)]
        if settings.tokenizer.decimal:
            texts = [read_ids(settings.tokenizer.vocab_size, text) for text in texts]
        of_keys.append(texts)
    return of_keys


def _encode_documents(
    documents: tuple[list[Any], ...], settings: Settings, encode: Encode
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids, the sequences' lengths, and how many sequences each document has."""
    ids, lengths = _encode(list(itertools.chain(*documents)), settings, encode)
    owners = np.repeat(np.arange(len(documents)), list(map(len, documents)))[lengths > 0]
    lengths, sequences = lengths[lengths > 0], np.bincount(owners, minlength=len(documents))
    if settings.append_eod:
        lasts = np.cumsum(sequences)[sequences > 0] - 1
        ids = np.insert(ids, np.cumsum(lengths)[lasts], settings.tokenizer.end_id)
        lengths[lasts] += 1
    return ids, lengths, sequences


def _encode(texts: list[Any], settings: Settings, encode: Encode) -> Encoded:
    if settings.tokenizer.decimal or not texts:
        return joined(texts)
    truth, encoded = reference(settings.tokenizer, settings.folder), encode(texts)
    spelling = [place for place, text in enumerate(texts) if settings.spelled and truth.spells_special(text)]
    before, after = truth.wrapping() if settings.wrapped else ([], [])
    if not (spelling or before or after):
        return encoded
    each: list[Any] = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
    for place in spelling:
        each[place] = truth.as_spelled(texts[place])
    ids = joined([part for one in each for part in (before, one, after) if len(part)]).ids
    return Encoded(ids, np.array(list(map(len, each))) + len(before) + len(after))
