"""A recipe's data once it is tokenized: which shards, in which order, make each source."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data import shards
from rayapp.data.tokenizer import StoredTokenizer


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
class SourceShards:
    train: list[Shard]
    validation: list[Shard]


@dataclass(frozen=True)
class Corpus:
    tokenizer: StoredTokenizer
    sources: dict[str, SourceShards]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Corpus":
        sources = {
            name: SourceShards(
                **{part: [Shard(**shard) for shard in listed] for part, listed in source.items()}
            )
            for name, source in content["sources"].items()
        }
        return cls(StoredTokenizer.from_json(content["tokenizer"]), sources)


class TokenStream:
    """Shards end to end. Where one stops and the next begins makes no difference to a row."""

    def __init__(self, parts: list[Shard]) -> None:
        self._shards = parts
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in parts)]
        self.tokens = self._starts[-1]

    def slices(self, start: int, end: int) -> Iterator[tuple[Shard, int, int]]:
        """The stream's tokens from `start` to `end`, as positions in shards."""
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            stop = min(end, self._starts[index + 1])
            yield self._shards[index], start - self._starts[index], stop - self._starts[index]
            start = stop


def read_tokens(slices: Sequence[tuple[Shard, int, int]], corpus: Corpus, tokens_folder: str) -> np.ndarray:
    """The slices' tokens, end to end."""
    dtype = shards.token_dtype(corpus.tokenizer.vocab_size)
    ranges = [(shards.shard_name(shard.id), a * dtype.itemsize, b * dtype.itemsize) for shard, a, b in slices]
    contents = storage.read_ranges(tokens_folder, ranges)
    for (name, start, end), content in zip(ranges, contents, strict=True):
        if len(content) != end - start:
            raise shards.damaged(storage.join(tokens_folder, name))
    return np.frombuffer(b"".join(contents), dtype)
