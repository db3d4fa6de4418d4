"""A recipe's data once it is tokenized: which shards, in which order, make each source."""

import bisect
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from rayapp.data import shards
from rayapp.data.tokenizer import StoredTokenizer

_ID_BYTES = 16
_PARTS = "train", "validation"


@dataclass(frozen=True)
class Shard:
    id: str
    tokens: int
    documents: int
    skipped: int
    files: list[str]
    plain_text: list[bool]
    """For each file, whether a document's line breaks are the file's."""
    lines_before: int
    """In its file, for a shard made from a byte range."""


@dataclass(frozen=True)
class Rows:
    """Of a source of examples: the file that puts them into rows, and what became of them."""

    id: str
    size: int
    train: int
    validation: int
    train_tokens: int
    validation_tokens: int
    kept: int
    cut: int
    dropped: dict[str, int]
    left_out: dict[str, int]
    """What the chat template ignores, and in how many examples."""


@dataclass(frozen=True)
class SourceShards:
    train: list[Shard]
    validation: list[Shard]
    rows: Rows | None = None


@dataclass(frozen=True)
class Corpus:
    tokenizer: StoredTokenizer
    sources: dict[str, SourceShards]

    def to_json(self) -> dict[str, Any]:
        sources = {  # Not through asdict, whose deep copies of a million shards take a minute.
            name: {part: list(map(vars, getattr(source, part))) for part in _PARTS}
            | ({"rows": vars(source.rows)} if source.rows else {})
            for name, source in self.sources.items()
        }
        return {"tokenizer": asdict(self.tokenizer), "sources": sources}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Corpus":
        sources = {
            name: SourceShards(
                **{part: [Shard(**shard) for shard in source[part]] for part in _PARTS},
                rows=Rows(**source["rows"]) if "rows" in source else None,
            )
            for name, source in content["sources"].items()
        }
        return cls(StoredTokenizer.from_json(content["tokenizer"]), sources)


class Slice(NamedTuple):
    shard: int
    """Its place in the stream."""
    shard_id: str
    start: int
    end: int


class TokenStream:
    """Shards end to end. Where one stops and the next begins makes no difference to a row.

    Every worker gets a copy, so it holds 24 bytes for each shard and no objects.
    """

    def __init__(self, parts: list[Shard]) -> None:
        self._ids = bytes.fromhex("".join(shard.id for shard in parts))
        self._starts = array("q", itertools.accumulate((shard.tokens for shard in parts), initial=0))
        self.tokens = self._starts[-1]

    def slices(self, start: int, end: int) -> Iterator[Slice]:
        """The stream's tokens from `start` to `end`, as positions in shards."""
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            stop = min(end, self._starts[index + 1])
            shard_id = self._ids[_ID_BYTES * index : _ID_BYTES * (index + 1)].hex()
            yield Slice(index, shard_id, start - self._starts[index], stop - self._starts[index])
            start = stop


def read_tokens(slices: Sequence[Slice], tokenizer: StoredTokenizer, tokens_folder: str) -> np.ndarray:
    """The slices' tokens, end to end."""
    dtype = shards.token_dtype(tokenizer.vocab_size)
    size = dtype.itemsize
    ranges = [(shards.shard_name(one.shard_id), one.start * size, one.end * size) for one in slices]
    return np.frombuffer(b"".join(shards.read_whole(tokens_folder, ranges)), dtype)
