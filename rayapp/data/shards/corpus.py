"""A recipe's data once it is tokenized: which shards, in which order, make each source."""

import bisect
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.read import mock
from rayapp.data.read.mock import MockTokens
from rayapp.data.shards import blocks, shard_file
from rayapp.data.shards.branch_point import BranchPoint
from rayapp.data.shards.curation import Curation
from rayapp.data.shards.megatron_files import TokenFiles
from rayapp.data.shards.selection import Selection, locate
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError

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
    """The lines of its file before it, for a shard made from a byte range."""
    prefix: str | None = None
    """The path of Megatron's token files, if they stand in for a shard. Their sequences are its documents."""
    dtype: str = ""
    checksum: str = ""
    """The hash of its content, which a rebuilt shard must have too. Formats 1 and 2 have none."""
    selection: Selection | None = None
    """The documents that curation chose. Without one, all are used."""

    @property
    def used(self) -> "Shard | Selection":
        """What has the `id`, `tokens` and `documents` that rows are made of."""
        return self.selection or self

    def to_json(self) -> dict[str, Any]:
        keys = {key: value for key, value in vars(self).items() if key != "selection"}
        return keys | {"selection": vars(self.selection)} if self.selection else keys

    @classmethod
    def from_json(cls, keys: dict[str, Any]) -> "Shard":
        return cls(**keys | {"selection": Selection(**keys["selection"])} if "selection" in keys else keys)

    @property
    def token_files(self) -> TokenFiles:
        return TokenFiles(str(self.prefix), self.dtype, self.documents, self.tokens)


@dataclass(frozen=True)
class Splits:
    """The token counts of a source that is split by sequences."""

    split: str
    train_tokens: int
    validation_tokens: int


@dataclass(frozen=True)
class Rows:
    """A source's rows file, and counts of what became of its examples."""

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
    checksum: str = ""


class HeldOut(NamedTuple):
    """The settings that decide which of a source's tokens are held out."""

    length: int
    split: str


@dataclass(frozen=True)
class SourceShards:
    train: list[Shard]
    validation: list[Shard]
    rows: Rows | None = None
    splits: Splits | None = None
    notes: tuple[str, ...] = ()
    """Warnings from a sample of its text."""
    held_out: HeldOut | None = None
    """Those of an earlier run that the model has been through, in place of the recipe's."""
    curation: Curation | None = None

    @property
    def splits_documents(self) -> bool:
        """Whether `validation` is a selection from the source's own files, and not files of its own."""
        return bool(self.curation and self.curation.held_out_below)

    @property
    def selections(self) -> list[Selection]:
        return [shard.selection for shard in (*self.train, *self.validation) if shard.selection]

    @property
    def content(self) -> str:
        return storage.digest([shard.used.id for shard in self.train])


@dataclass(frozen=True)
class Corpus:
    tokenizer: StoredTokenizer
    sources: dict[str, SourceShards]
    branch: BranchPoint | None = None
    """A branch of a run folder before format 3 has none: it takes its batches as if it had run from step 1."""

    def to_json(self) -> dict[str, Any]:
        sources = {  # Not through asdict, whose deep copies of a million shards take a minute.
            name: {part: list(map(Shard.to_json, getattr(source, part))) for part in _PARTS}
            | ({"rows": vars(source.rows)} if source.rows else {})
            | ({"splits": vars(source.splits)} if source.splits else {})
            | ({"notes": source.notes} if source.notes else {})
            | ({"held_out": source.held_out._asdict()} if source.held_out else {})
            | ({"curation": source.curation.to_json()} if source.curation else {})
            for name, source in self.sources.items()
        }
        branch = {"branch": self.branch.to_json()} if self.branch else {}
        return {"tokenizer": asdict(self.tokenizer), "sources": sources} | branch

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Corpus":
        sources = {
            name: SourceShards(
                **{part: list(map(Shard.from_json, source[part])) for part in _PARTS},
                rows=Rows(**source["rows"]) if "rows" in source else None,
                splits=Splits(**source["splits"]) if "splits" in source else None,
                notes=tuple(source.get("notes", ())),
                held_out=HeldOut(**source["held_out"]) if "held_out" in source else None,
                curation=Curation.from_json(source["curation"]) if "curation" in source else None,
            )
            for name, source in content["sources"].items()
        }
        branch = BranchPoint.from_json(content["branch"]) if "branch" in content else None
        return cls(StoredTokenizer.from_json(content["tokenizer"]), sources, branch)


class Slice(NamedTuple):
    shard: int
    """The shard's place in the stream."""
    shard_id: str
    start: int
    end: int
    files: TokenFiles | None = None
    """Set if the tokens are read in place from Megatron's files."""
    selection_id: str = ""
    """Set if `start` and `end` count only the tokens that this selection keeps."""


class TokenStream:
    """Shards end to end. Where one stops and the next begins makes no difference to a row.

    Every worker gets a copy, so it holds 25 bytes and no object for each shard of ours, or 42 with selections.
    """

    def __init__(self, parts: list[Shard]) -> None:
        self._ids = bytes.fromhex("".join(shard.id for shard in parts))
        self._selections = b""
        if any(shard.selection for shard in parts):  # Then only an empty shard has none, and is never read.
            self._selections = bytes.fromhex("".join(shard.used.id for shard in parts))
        self._id_bytes = len(self._ids) // max(1, len(parts))
        self._starts = array("q", itertools.accumulate((shard.used.tokens for shard in parts), initial=0))
        self.tokens = self._starts[-1]
        self._files = {index: shard.token_files for index, shard in enumerate(parts) if shard.prefix}

    def slices(self, start: int, end: int) -> Iterator[Slice]:
        """The stream's tokens from `start` to `end`, as positions in shards."""
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            stop = min(end, self._starts[index + 1])
            own, first = slice(self._id_bytes * index, self._id_bytes * (index + 1)), self._starts[index]
            shard_id, selection_id = self._ids[own].hex(), self._selections[own].hex()
            yield Slice(index, shard_id, start - first, stop - first, self._files.get(index), selection_id)
            start = stop


def in_shards(slices: Sequence[Slice], folder: str) -> Iterator[Slice]:
    """Replace each slice of a selection with the slices of its shard that it stands for."""
    wanted = [(one.selection_id, one.start, one.end) for one in slices if one.selection_id]
    found = iter(locate(wanted, folder) if wanted else ())
    for one in slices:
        if one.selection_id:
            yield from (Slice(one.shard, one.shard_id, start, end) for start, end in next(found))
        else:
            yield one


def read_tokens(slices: Sequence[Slice], tokenizer: StoredTokenizer, folder: str) -> np.ndarray:
    """The slices' tokens, end to end."""
    dtype, by_files = shard_file.token_dtype(tokenizer.vocab_size), defaultdict(list)
    slices = list(in_shards(slices, folder))
    for one in slices:
        by_files[one.files].append(one)
    contents = {
        files: iter(_read_in_place(files, own, tokenizer) if files else _read_shards(own, tokenizer, folder))
        for files, own in by_files.items()
    }
    return np.frombuffer(b"".join(next(contents[one.files]) for one in slices), dtype)


def _read_shards(slices: list[Slice], tokenizer: StoredTokenizer, folder: str) -> list[bytes]:
    dtype = shard_file.token_dtype(tokenizer.vocab_size)
    size = dtype.itemsize
    ranges = [(shard_file.shard_name(one.shard_id), one.start * size, one.end * size) for one in slices]
    contents = shard_file.read_whole(folder, ranges)

    def has_unknown(content: bytes) -> bool:  # This is all that shows damage in a shard without checksums.
        return bool(np.frombuffer(content, dtype).max(initial=0) >= tokenizer.vocab_size)

    if has_unknown(b"".join(contents)):
        name = next(one[0] for one, content in zip(ranges, contents, strict=True) if has_unknown(content))
        raise blocks.damaged(storage.join(folder, name), "it holds an id that the tokenizer lacks")
    return contents


def readable(files: TokenFiles, tokenizer: StoredTokenizer) -> TokenFiles | MockTokens:
    return MockTokens(tokenizer.vocab_size, tokenizer.end_id) if files.prefix == mock.PATH else files


def _read_in_place(files: TokenFiles, slices: list[Slice], tokenizer: StoredTokenizer) -> list[bytes]:
    tokens = readable(files, tokenizer).read([(one.start, one.end) for one in slices])
    if len(foreign := tokens[(tokens < 0) | (tokens >= tokenizer.vocab_size)]):
        raise UserError(
            f"{files.prefix}.bin holds the id {foreign[0]}, and the tokenizer has {tokenizer.vocab_size:,} tokens. "
            "Set 'tokenizer' to the one that made the file."
        )
    tokens = tokens.astype(shard_file.token_dtype(tokenizer.vocab_size))
    edges = itertools.accumulate((one.end - one.start for one in slices), initial=0)
    return [tokens[start:end].tobytes() for start, end in itertools.pairwise(edges)]
