"""The orders `megatron` and `documents`. They shuffle sequences before cutting rows, and so need indices."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.base_order import BaseOrder
from rayapp.data.megatron.blends import BlendIndices, BlendPlan
from rayapp.data.megatron.row_file import PIECE, Chunks, RowFile, file_name
from rayapp.data.megatron.samples import (
    SampleCounts,
    SampleFormat,
    Samples,
    concatenated_ranges,
    count_samples,
    split_ranges,
)
from rayapp.data.megatron.sources import sequence_lengths
from rayapp.data.shards.corpus import Corpus, Shard, Slice, SourceShards, TokenStream
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import BatchSchedule

_TOKENS_IN_A_CHUNK = 1 << 26


class Window(NamedTuple):
    source: str
    stream: TokenStream
    pieces: np.ndarray

    @property
    def length(self) -> int:
        return int(self.pieces["length"].sum())

    def slices(self) -> Iterator[Slice]:
        for start, length, _ in self.pieces.tolist():
            yield from self.stream.slices(start, start + length)


class _Split(NamedTuple):
    """One split of one source."""

    source: str
    shards: list[Shard]
    split: str
    share: int
    """Which of the split's shares it is: 0 for training, 1 for validation."""
    sizes: SampleCounts
    format: SampleFormat

    @property
    def identity(self) -> object:
        """Everything that decides its first samples, however many follow."""
        sizes = None if self.format.cut_once else self.sizes
        return [shard.used.id for shard in self.shards], self.split, self.share, sizes, self.format

    def samples(self, seed: int, tokens_folder: str) -> Samples:
        lengths = sequence_lengths(self.shards, tokens_folder)
        ids = split_ranges(self.split, len(lengths))[self.share]
        assert ids
        return Samples(lengths, ids, self.sizes, self.format, seed)


class IndexedSource:
    def __init__(self, name: str, source: SourceShards, format: SampleFormat, keep_tail: bool) -> None:
        assert source.splits
        self._name, self._source, self._splits, self._format = name, source, source.splits, format
        tail = format._replace(keep_tail=keep_tail)
        sizes = count_samples(self._splits.validation_tokens, None, tail, name)
        shards, share = (source.validation, 0) if source.validation else (source.train, 1)
        self.validation = _Split(name, shards, self._splits.split, share, sizes, tail)
        self.train_rows, self.validation_rows = self.train(None).sizes.samples, sizes.samples
        self.train_tokens = self.train_rows * format.length
        self.validation_tokens = self.validation_rows * format.length

    def train(self, requested: int | None) -> _Split:
        what = f"The training split of data.sources.{self._name}"
        sizes = count_samples(self._splits.train_tokens, requested, self._format, what)
        return _Split(self._name, self._source.train, self._splits.split, 0, sizes, self._format)


class IndexedOrder(BaseOrder):
    """Counts steps and rows without reading any file. `opened` gives the rows themselves."""

    sources: dict[str, IndexedSource]

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        super().__init__(recipe, corpus)
        data, branch, self._eval_rows = recipe.data, self.branch, recipe.train.eval_rows
        format = SampleFormat(data.sequence_length, data.extra_tokens, cut_once=data.order == "documents")
        keep_tail = not data.drop_last_partial_validation_sequence
        self.sources = {
            name: IndexedSource(name, corpus.sources[name], format, keep_tail) for name in data.sources
        }
        trained = {name: source for name, source in data.sources.items() if source.path}
        self.positions = {}
        for name in trained:
            order = storage.digest(self.sources[name].validation.split, format, self._seed)
            self.positions[name] = branch.position(name, corpus.sources[name].content, order, 0)
        weights = [source.weight_after(0) for source in trained.values()] if data.weighted else None
        size = self._wanted_rows()
        plan = BlendPlan(len(trained), weights, size, data.mid_level_dataset_surplus)

        self._build(plan, first_row=0)
        self.keeps_blend = not branch.step or storage.digest(self.identity) == branch.blend
        if not self.keeps_blend:  # A blend of its own, which goes on in each source.
            self._build(plan._replace(size=size and max(1, size - branch.rows)), branch.rows)
        for name, built in self._built.items():
            self.positions[name] = self.positions[name]._replace(built=built)

        available = self._first_row + self._blend.length(self._counts)
        self.total_rows = size or available
        if available < max(1, self.total_rows):
            raise UserError(
                f"A blend without weights goes through its sources once, which gives {available:,} rows, "
                f"{self.batches.steps_for(available + 1) - 1:,} steps. Give weights, or fewer train.steps."
            )

    def _build(self, plan: BlendPlan, first_row: int) -> None:
        """Decide how many samples each source is built with, for a blend that begins at `first_row`."""
        self._first_row, self._built = first_row, {}
        self._parts: list[_Split] = []
        self._offsets: list[int] = []
        self._counts: list[int] = []
        for (name, position), request in zip(self.positions.items(), plan.requests(), strict=True):
            source, taken = self.sources[name], position.taken if first_row else 0
            # Megatron's shuffle changes with the number of samples, so a source that has begun keeps its own.
            keeps = taken and not source.validation.format.cut_once
            self._built[name] = position.built if keeps else taken + request if request else 0
            part = source.train(self._built[name])
            count = part.sizes.samples
            if first_row:
                count = plan.size if request and plan.size else source.train_rows - taken
            if count > 0 or not first_row:
                self._parts.append(part)
                self._offsets.append(taken)
                self._counts.append(count)
        self._blend = plan._replace(sources=len(self._parts))

    @property
    def identity(self) -> object:
        """What decides the order. Runs with the same identity begin with the same rows."""
        branch = (self._first_row, self._offsets) if self._first_row else ()
        return [part.identity for part in self._parts], self._blend.weights, self._seed, *branch

    def _rows_taken(self, end: int) -> Counter[str]:
        own = slice(self.branch.rows - self._first_row, end - self._first_row)
        taken = np.bincount(self._indices().sources[own]).tolist() if end > self.branch.rows else []
        return Counter({part.source: count for part, count in zip(self._parts, taken, strict=False)})

    def _blend_at(self, row: int) -> tuple[str, int]:
        return storage.digest(self.identity), self._first_row

    @property
    def _stored_rows(self) -> int:
        return self.total_rows - self._first_row

    def opened(self, tokens_folder: str) -> "IndexedRows":
        """Builds the indices if their rows are not stored yet."""

        def stored(
            parts: list[_Split], identity: object, rows: int, indices: BlendIndices | None = None
        ) -> _StoredRows:
            def make() -> Chunks:
                return _chunks(parts, indices or self._indices(), self._seed, tokens_folder)

            streams = [(part.source, TokenStream(part.shards)) for part in parts]
            return _StoredRows(RowFile.of(tokens_folder, identity, rows, make), streams)

        validation = {
            part.source: stored([part], identity, rows, _in_order(rows))
            for part, identity, rows in self._held_out()
        }
        train = stored(self._parts, self.identity, self._stored_rows)
        return IndexedRows(train, validation, self.batches, range(self._first_row, self.total_rows))

    def files(self) -> dict[str, int]:
        """The name of each file that `opened` stores, with its number of rows."""
        held_out = {file_name(identity, rows): rows for _, identity, rows in self._held_out()}
        return {file_name(self.identity, self._stored_rows): self._stored_rows} | held_out

    def _held_out(self) -> Iterator[tuple[_Split, object, int]]:
        for source in self.sources.values():
            if rows := min(source.validation_rows, self._eval_rows):
                yield source.validation, [source.validation.identity, self._seed], rows

    def _indices(self) -> BlendIndices:
        names, rows = [part.source for part in self._parts], self._stored_rows
        indices = _in_order(rows) if self._blend.is_single else self._blend.indices(self._counts, names, rows)
        if not self._first_row:
            return indices
        # After its last sample, a source begins again with its first.
        samples = np.array([part.sizes.samples for part in self._parts])[indices.sources]
        return indices._replace(items=(indices.items + np.array(self._offsets)[indices.sources]) % samples)


class _StoredRows(NamedTuple):
    file: RowFile
    streams: list[tuple[str, TokenStream]]

    def read(self, rows: range) -> list[Window]:
        return [Window._make([*self.streams[pieces["source"][0]], pieces]) for pieces in self.file.read(rows)]


class IndexedRows(NamedTuple):
    train: _StoredRows
    held_out: dict[str, _StoredRows]
    batches: BatchSchedule
    numbers: range
    """The numbers in the run of the rows in `train`."""

    def rows(self, step: int, positions: range | None = None) -> list[Window]:
        own, first = self.batches.rows_of(step), self.numbers.start
        wanted = range(len(self.numbers))[own.start - first : own.stop - first]
        return self.train.read(wanted if positions is None else wanted[positions.start : positions.stop])

    def validation(self, name: str, indices: range) -> list[Window]:
        return self.held_out[name].read(indices)


def _in_order(rows: int) -> BlendIndices:
    return BlendIndices(np.zeros(rows, np.int16), np.arange(rows))


def _chunks(parts: list[_Split], indices: BlendIndices, seed: int, tokens_folder: str) -> Chunks:
    """Yields the pieces of the blend's rows, a chunk of rows at a time."""
    samples_of = functools.cache(lambda number: parts[number].samples(seed, tokens_folder))
    rows = max(1, _TOKENS_IN_A_CHUNK // parts[0].format.length)
    for start in range(0, len(indices.sources), rows):
        sources, items = (one[start : start + rows] for one in indices)
        found = {}
        counts = np.empty(len(sources), np.int64)
        for number in np.unique(sources).tolist():
            own = np.flatnonzero(sources == number)
            found[number] = own, samples_of(number).pieces(items[own])
            counts[own] = found[number][1].counts
        pieces, firsts = np.empty(counts.sum(), PIECE), np.cumsum(counts) - counts
        for number, (own, some) in found.items():
            places = concatenated_ranges(firsts[own], some.counts)
            pieces["start"][places], pieces["length"][places] = some.starts, some.lengths
            pieces["source"][places] = number
        yield pieces, counts
