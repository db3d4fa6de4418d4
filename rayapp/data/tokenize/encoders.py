"""Text to token ids: the reference tokenizer, and faster libraries that must prove that they agree."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rayapp import storage
from rayapp.data.chat.template import any_of
from rayapp.data.tokenize.tokenizer import StoredTokenizer, load_pretrained

Output = TypeVar("Output")

_SAMPLE_DOCUMENTS = 4
_SAMPLE_CHARS = 2048
_AWKWARD_TEXTS = (
    "It's 12,345.678 o'clock; THEY'LL   pay\t$5!\n\n\n  def f(x):\r\n\treturn x  \n",
    " e\u0301 \u00e9 \ufb01 \u00a0\u2028\ufeff\u200d\x85 \u0663\u00b2 ß İ Ελλάς Привет 你好。 สวัสดี नमस्ते 👩\u200d🔬",
    "\x00 \x04 \x1c\x1f \x7f",
)


class Encoded(NamedTuple):
    ids: np.ndarray
    """The ids of all the texts, end to end."""
    lengths: np.ndarray

    @classmethod
    def joined(cls, sequences: Sequence[Any]) -> "Encoded":
        lengths = np.array(list(map(len, sequences)), np.int64)
        return cls(np.concatenate([np.zeros(0, np.int64), *sequences]), lengths)


Encode = Callable[[list[str]], Encoded]


class Disagreement(Exception):
    """A fast library gave other ids than the reference."""


class Reference:
    """Hugging Face's own tokenizer, made to treat the spelling of a special token as text.

    The exceptions are the stored tokenizer's `special_tokens`.
    """

    def __init__(
        self, tokenizer: StoredTokenizer, tokens_folder: str, edited: dict[str, Any] | None = None
    ) -> None:
        """`edited` replaces what `read_definition` gives."""
        folder = storage.join(tokens_folder, tokenizer.folder)
        self._encode: Callable[[list[str]], list[list[int]]]
        self.decode: Callable[[list[int]], str]
        self.vocabulary: Callable[[], dict[str, int]]
        if tokenizer.standalone:
            from tokenizers import Tokenizer

            if edited or tokenizer.special_tokens:
                rust = Tokenizer.from_str(json.dumps(edited or read_definition(tokenizer, tokens_folder)))
            else:
                rust = Tokenizer.from_buffer(storage.read_bytes(storage.join(folder, "tokenizer.json")))
            rust.no_truncation()
            rust.no_padding()
            rust.encode_special_tokens = True
            batch = functools.partial(rust.encode_batch_fast, add_special_tokens=False)
            self._encode = lambda texts: [one.ids for one in batch(texts)]
            self.decode = _keeping_accents(lambda ids: rust.decode(ids, skip_special_tokens=False), rust)
            self._plain = functools.cache(lambda: _plain_rust(rust.to_str()))
            self.vocabulary, added = rust.get_vocab, rust.get_added_tokens_decoder()
        else:
            python = load_pretrained(folder, tokenizer.trust_remote_code)
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            self._encode = lambda texts: python(texts, **options)["input_ids"]
            if tokenizer.special_tokens:
                kept = {one: python.convert_tokens_to_ids(one) for one in tokenizer.special_tokens}
                self._encode = functools.partial(_around_tokens, self._encode, kept)
            backend = getattr(python, "backend_tokenizer", None)
            self.decode = _keeping_accents(python.decode, backend) if backend else python.decode
            self._plain = functools.cache(lambda: python.encode)
            self.vocabulary, added = python.get_vocab, python.added_tokens_decoder
        self.added: dict[int, Any] = added
        special = {number: token.content for number, token in added.items() if token.special}
        self.reserved = {n: one for n, one in special.items() if one not in tokenizer.special_tokens}
        """The special tokens that are never produced by encoding a text."""
        self._special_ids = set(self.reserved)
        self._special_spelling = any_of(self.reserved.values())

    def __call__(self, texts: list[str]) -> Encoded:
        encoded = [self._as_text(text, ids) for text, ids in zip(texts, self._encode(texts), strict=True)]
        ids = np.fromiter(itertools.chain.from_iterable(encoded), np.uint32)
        return Encoded(ids, np.array([len(one) for one in encoded], np.int64))

    def spells_special(self, text: str) -> bool:
        return bool(self._special_spelling.search(text))

    def as_spelled(self, text: str) -> list[int]:
        """Encode as other tools do, for which the spelling of a special token is that token."""
        return self._plain()(text, add_special_tokens=False)

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer's own template puts before a text, and after it."""
        bare, wrapped = self.as_spelled("a"), self._plain()("a", add_special_tokens=True)
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]

    def _as_text(self, text: str, ids: list[int]) -> list[int]:
        # Unigram vocabularies hold their special tokens as ordinary pieces too: break the spelling.
        if self._special_ids.isdisjoint(ids):
            return ids
        cuts = [0, *(match.start() + 1 for match in self._special_spelling.finditer(text)), len(text)]
        parts = [text[start:end] for start, end in itertools.pairwise(cuts)]
        return list(itertools.chain(*self._encode(parts))) if len(parts) > 1 else ids


def read_definition(tokenizer: StoredTokenizer, tokens_folder: str) -> dict[str, Any]:
    """The tokenizer.json, edited so that the tokens that a text may spell are not marked as special."""
    definition = storage.read_json(storage.join(tokens_folder, tokenizer.folder, "tokenizer.json"))
    for token in definition["added_tokens"]:
        token["special"] &= token["content"] not in tokenizer.special_tokens
    return definition


def _keeping_accents(decode: Callable[[list[int]], str], rust: Any) -> Callable[[list[int]], str]:
    """A byte-level decoder takes the letters of an added token, such as ö, for the names of bytes."""
    from tokenizers.decoders import ByteLevel

    added = rust.get_added_tokens_decoder() if isinstance(rust.decoder, ByteLevel) else {}
    garbled = {
        number: token.content
        for number, token in added.items()
        # A token of the vocabulary proper does stand for bytes.
        if not token.content.isascii()
        and rust.model.token_to_id(token.content) is None
        and decode([number]) != token.content
    }

    def in_runs(ids: list[int]) -> str:
        runs = itertools.groupby(ids, garbled.__contains__)
        return "".join(
            "".join(garbled[one] for one in run) if spelled else decode(list(run)) for spelled, run in runs
        )

    return in_runs if garbled else decode


def _around_tokens(
    encode: Callable[[list[str]], list[list[int]]], tokens: dict[str, int], texts: list[str]
) -> list[list[int]]:
    def one(parts: list[str]) -> list[int]:
        between, named = encode(parts[::2]), [[tokens[name]] for name in parts[1::2]]
        return [number for ids, token in zip(between, [*named, []], strict=True) for number in ids + token]

    return list(map(one, map(any_of(tokens).split, texts)))


def _plain_rust(definition: str) -> Callable[..., list[int]]:
    from tokenizers import Tokenizer

    rust = Tokenizer.from_str(definition)
    return lambda text, **options: rust.encode(text, **options).ids


def reference(tokenizer: StoredTokenizer, tokens_folder: str) -> Reference:
    return _reference(replace(tokenizer, chat=None), tokens_folder)


_reference = functools.lru_cache(maxsize=2)(Reference)


def with_fastest(tokenizer: StoredTokenizer, folder: str, work: Callable[[str, Encode], Output]) -> Output:
    """Call `work` with the fastest back end's name and encoder. `folder` is the folder of shards.

    It begins again with the next back end if one disagrees, so it must keep nothing when it fails.
    """
    for name in FAST_LIBRARIES if tokenizer.standalone and not tokenizer.decimal else ():
        if encode := _fast_encoder(name, tokenizer, folder):
            with suppress(Disagreement):
                return work(name, encode)
    return work("reference", reference(tokenizer, folder))


def _gigatoken(definition: str) -> Encode:
    import awkward
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(definition)

    def encode(texts: list[str]) -> Encoded:
        ragged = tokenizer.encode_batch(texts, parallel=False)
        return Encoded(np.asarray(awkward.flatten(ragged)), np.asarray(awkward.num(ragged)))

    return encode


def _fastokens(definition: str) -> Encode:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(definition)

    def encode(texts: list[str]) -> Encoded:
        ids, offsets = tokenizer.encode_batch_flat(texts)
        return Encoded(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))

    return encode


FAST_LIBRARIES: dict[str, Callable[[str], Encode]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}


@functools.lru_cache(maxsize=4)
def _fast_encoder(name: str, tokenizer: StoredTokenizer, tokens_folder: str) -> Encode | None:
    """None if the library is not installed, refuses this tokenizer, or is wrong on awkward text."""
    definition = read_definition(tokenizer, tokens_folder)
    # A library that knows no special tokens cannot find one inside a document.
    definition["added_tokens"] = [token for token in definition["added_tokens"] if not token["special"]]
    definition |= {"truncation": None, "padding": None, "post_processor": None}
    trusted = reference(tokenizer, tokens_folder)
    if (unchecked := _attempt(FAST_LIBRARIES[name], json.dumps(definition))) is None:
        return None

    def encode(texts: list[str], sample: Callable[[list[str]], Sequence[int]] = _sample) -> Encoded:
        # Refusing a text, such as one with a byte that the vocabulary lacks, is no reason for distrust.
        if (encoded := _attempt(unchecked, texts)) is None:
            return trusted(texts)
        _compare(texts, encoded, sample(texts), trusted)
        return encoded

    spellings = [f"a {token.content} b{token.content}c" for token in list(trusted.added.values())[:2048]]
    try:
        for probes in filter(None, [*([text] for text in _AWKWARD_TEXTS), spellings]):
            encode(probes, sample=lambda texts: range(len(texts)))
    except Disagreement:
        return None
    return encode


def _attempt(call: Callable[[Any], Output], argument: Any) -> Output | None:
    """Call a fast library. None if it fails."""
    try:
        return call(argument)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # A Rust panic is no Exception.
        return None


def _sample(texts: list[str]) -> Sequence[int]:
    """Pick the texts to check: evenly spread, and one beyond ASCII, where libraries differ most."""
    spread = np.linspace(0, len(texts) - 1, _SAMPLE_DOCUMENTS, dtype=int).tolist()
    return sorted({*spread, next((index for index, text in enumerate(texts) if not text.isascii()), 0)})


def _compare(texts: list[str], encoded: Encoded, sample: Sequence[int], trusted: Reference) -> None:
    if len(encoded.lengths) != len(texts):
        raise Disagreement
    ends = np.cumsum(encoded.lengths)
    for index in sample:
        ids = encoded.ids[ends[index] - encoded.lengths[index] : ends[index]]
        expected = trusted([texts[index][:_SAMPLE_CHARS]]).ids
        if len(texts[index]) > _SAMPLE_CHARS:  # Ids near the cut rightly differ.
            expected = expected[: len(expected) * 3 // 4]
            ids = ids[: len(expected)]
        if not np.array_equal(ids, expected):
            raise Disagreement
