"""Rows of examples, without padding: what one worker consumes in one step of post-training."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.megatron.order import Window
from rayapp.data.order.batches import HASH_MODULUS, BatchReader
from rayapp.data.order.sources import NumberedRow, Row
from rayapp.data.order.streaming import AnyRow
from rayapp.data.shards import blocks, shard_file
from rayapp.data.shards.corpus import Corpus, Rows
from rayapp.data.shards.example_rows import file_name, read_entries
from rayapp.data.shards.sequences import WORD, TokenSequence, from_bytes
from rayapp.recipe import Recipe


@dataclass(frozen=True)
class ExampleRow:
    sequences: list[TokenSequence]
    """Examples that are packed together, or the chosen side and the rejected one."""
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    number: int = 0
    """The row's number among those of its source."""

    def with_metadata(self, **metadata: Any) -> "ExampleRow":
        return replace(self, metadata=self.metadata | metadata)


@dataclass(frozen=True)
class ExampleBatch:
    first_row: int
    """Position of its first row among the rows of all workers."""
    rows: list[ExampleRow]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for row in self.rows for sequence in row.sequences]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def row_hash_sum(self) -> int:
        total = 0
        for position, row in enumerate(self.rows, self.first_row):
            digest = xxhash.xxh3_64(json.dumps(row.metadata, sort_keys=True).encode(), seed=position)
            for sequence in row.sequences:
                digest.update(sequence.ids.astype(WORD).tobytes() + sequence.trained.tobytes())
            total += digest.intdigest()
        return total % HASH_MODULUS


class ExampleReader(BatchReader):
    def __init__(self, recipe: Recipe, corpus: Corpus, tokens_folder: str) -> None:
        super().__init__(recipe, corpus, tokens_folder)
        self._shard_names = {
            name: [shard_file.shard_name(shard.id) for shard in (*source.train, *source.validation)]
            for name, source in corpus.sources.items()
            if source.rows
        }

    def read_row(self, row: AnyRow) -> ExampleRow:
        return next(self._read([(0, [row])])).rows[0]

    def _read(self, groups: Sequence[tuple[int, Sequence[AnyRow]]]) -> Iterator[ExampleBatch]:
        wanted = [row for _, rows in groups for row in rows]
        texts = self._read_text([row for row in wanted if not isinstance(row, NumberedRow)])
        numbered = defaultdict(list)
        for row in wanted:
            if isinstance(row, NumberedRow):
                numbered[row.source].append(row)
        examples = {name: self._read_examples(rows) for name, rows in numbered.items()}
        for first_row, rows in groups:
            readers = (examples[row.source] if isinstance(row, NumberedRow) else texts for row in rows)
            yield ExampleBatch(first_row, [next(reader) for reader in readers])

    def _read_text(self, rows: list[Row | Window]) -> Iterator[ExampleRow]:
        (batch,) = super()._read([(0, rows)])
        for index, length in enumerate(batch.lengths_B):
            ids, trained = batch.input_ids_BT[index, :length], batch.trained_BT[index, :length]
            starts = np.flatnonzero(~trained)[1:]  # Where isolated documents begin.
            sequences = list(map(TokenSequence, np.split(ids, starts), np.split(trained, starts)))
            yield ExampleRow(sequences, source=batch.sources[index])

    def _read_examples(self, rows: list[NumberedRow]) -> Iterator[ExampleRow]:
        names, length = self._shard_names[rows[0].source], self._recipe.data.sequence_length
        entries = read_entries(rows[0].rows, [row.number for row in rows], self.tokens_folder)
        every = np.concatenate(entries)
        if not shard_file.has_checksums(names[0]):
            self._require_plausible(every, names, rows[0].rows)
        examples = read_examples(every, names, self.tokens_folder)
        for row, own in zip(rows, entries, strict=True):
            sides, metadata = zip(*itertools.islice(examples, len(own)), strict=True)
            sequences = [sequence.until(length) for sequence in itertools.chain(*sides)]
            yield ExampleRow(sequences, metadata[0], row.source, row.number)

    def _require_plausible(self, entries: np.ndarray, names: list[str], rows: Rows) -> None:
        """Check what can be checked in the formats without checksums."""
        folder, rows_file = self.tokens_folder, file_name(rows.id)
        if entries["shard"].max(initial=0) >= len(names):
            raise blocks.damaged(storage.join(folder, rows_file), "it names a shard that there is not")
        examples = read_examples(entries, names, folder)
        for shard in entries["shard"].tolist():
            with suppress(ValueError):
                sides, _ = next(examples)
                if sides and max(side.ids.max() for side in sides) < self.tokenizer.vocab_size:
                    continue
            raise blocks.damaged(storage.join(folder, names[shard]), "an example in it cannot be read")


def read_examples(
    entries: np.ndarray, shard_names: Sequence[str], tokens_folder: str
) -> Iterator[tuple[list[TokenSequence], dict[str, Any]]]:
    places = [
        (shard_names[shard], start * WORD.itemsize, (start + words) * WORD.itemsize)
        for start, words, shard in entries[["start", "words", "shard"]].tolist()
    ]
    return map(from_bytes, shard_file.read_whole(tokens_folder, places))


def reader_of(recipe: Recipe, corpus: Corpus, tokens_folder: str) -> BatchReader:
    kind = ExampleReader if recipe.train.spec.takes_examples else BatchReader
    return kind(recipe, corpus, tokens_folder)
