"""The rows of step N, as a pure function of the recipe, the shards and N."""

import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from rayapp.data.megatron.order import IndexedOrder
from rayapp.data.order.blend import Blend
from rayapp.data.permutation import key_of, permute
from rayapp.data.shards.corpus import Corpus, Rows, Slice, SourceShards, TokenStream
from rayapp.errors import UserError
from rayapp.recipe import Data, Recipe

# Not from the seed, so that runs with different seeds are scored on the same held-out rows.
_SPLIT_KEY = key_of("split")


class Row(NamedTuple):
    source: str
    stream: TokenStream
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    def slices(self) -> Iterator[Slice]:
        return self.stream.slices(self.start, self.end)


class NumberedRow(NamedTuple):
    source: str
    rows: Rows
    number: int


class ExampleSource:
    """A source of examples, which were split and put into rows when it was prepared."""

    def __init__(self, name: str, rows: Rows) -> None:
        self._name, self.rows = name, rows
        self.train_rows, self.validation_rows = rows.train, rows.validation
        self.train_tokens, self.validation_tokens = rows.train_tokens, rows.validation_tokens

    def train_row(self, taken: int, seed: int) -> NumberedRow:
        return NumberedRow(self._name, self.rows, _shuffled(taken, self.train_rows, seed, self._name))

    def validation_row(self, index: int) -> NumberedRow:
        number = self.train_rows + permute(index, self.validation_rows, _SPLIT_KEY)
        return NumberedRow(self._name, self.rows, number)


def _shuffled(taken: int, rows: int, seed: int, source: str) -> int:
    epoch, position = divmod(taken, rows)
    return permute(position, rows, key_of(seed, source, epoch))


class TextSource:
    """A source cut into rows that do not overlap, each of them for training, validation or test."""

    def __init__(self, name: str, shards: SourceShards, data: Data) -> None:
        self._name, self._length = name, data.sequence_length
        self._stream = TokenStream(shards.train)
        self._own_validation = TokenStream(shards.validation) if shards.validation else None
        self._rows = self._stream.tokens // self._length
        if shards.train and not self._rows:
            raise UserError(
                f"data.sources.{name} holds {self._stream.tokens:,} tokens, less than one row of "
                f"{self._length:,}. Add text or lower data.sequence_length."
            )
        if self._own_validation:
            self.train_rows = self._rows
            # A last, short row counts if it has a token to predict.
            self.validation_rows = math.ceil(Fraction(self._own_validation.tokens - 1, self._length))
        else:
            _, validation, test = data.split_shares
            self.validation_rows = min(math.ceil(validation * self._rows), self._rows - 1)
            self.train_rows = max(1, self._rows - self.validation_rows - math.floor(test * self._rows))
        self.train_tokens = self.train_rows * self._length
        self.validation_tokens = self.validation_rows * self._length

    def train_row(self, taken: int, seed: int) -> Row:
        """The source's next row, once `taken` of its rows have been used."""
        return self._split_row(_shuffled(taken, self.train_rows, seed, self._name))

    def validation_row(self, index: int) -> Row:
        if self._own_validation is None:
            return self._split_row(self.train_rows + index)
        start = permute(index, self.validation_rows, _SPLIT_KEY) * self._length
        end = min(start + self._length, self._own_validation.tokens)
        return Row(self._name, self._own_validation, start, end)

    def _split_row(self, index: int) -> Row:
        # Held-out rows are spread over the source, whose files are often sorted by topic or language.
        start = permute(index, self._rows, _SPLIT_KEY) * self._length
        return Row(self._name, self._stream, start, start + self._length)


class Order:
    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        data, train = recipe.data, recipe.train
        self._seed, self.batch_size = recipe.seed, train.batch_size
        self.sources: dict[str, TextSource | ExampleSource] = {
            name: ExampleSource(name, rows)
            if (rows := corpus.sources[name].rows)
            else TextSource(name, corpus.sources[name], data)
            for name in data.sources
        }
        sizes = {name: source.train_rows for name, source in self.sources.items()}
        # Weighted by size, every sum(sizes) rows take exactly one epoch from every source.
        phases = weight_phases(data) if data.weighted else {0: sizes}
        self._blend = Blend({steps * self.batch_size: one for steps, one in phases.items()}, self._seed)
        if train.steps:
            self.total_rows = train.steps * self.batch_size
        else:
            self.total_rows = math.ceil(Fraction(str(train.epochs)) * sum(sizes.values()))
        self.steps = -(-self.total_rows // self.batch_size)

    def rows(self, step: int, positions: range | None = None) -> list[Row | NumberedRow]:
        """A step's rows, or those at some positions. Steps count from 1, and the last may lack rows."""
        first = (step - 1) * self.batch_size
        wanted = range(self.batch_size) if positions is None else positions
        located = (self._blend.locate(first + one) for one in wanted if first + one < self.total_rows)
        return [self.sources[name].train_row(taken, self._seed) for name, taken in located]

    def validation(self, name: str, indices: range) -> list[Row | NumberedRow]:
        return [self.sources[name].validation_row(index) for index in indices]

    def opened(self, tokens_folder: str) -> "Order":
        """Unlike an indexed order, this one has no files to open."""
        return self

    def rows_by_source(self) -> Counter[str]:
        return self._blend.counts(self.total_rows)

    def repeats(self) -> dict[str, float]:
        """How many times the run goes through each source."""
        rows = self.rows_by_source()
        return {name: rows[name] / (source.train_rows or 1) for name, source in self.sources.items()}


def weight_phases(data: Data) -> dict[int, dict[str, float]]:
    """Every source's weight, by the number of steps after which it applies."""
    return {
        start: {name: source.weight_after(start) for name, source in data.sources.items()}
        for start in data.phase_starts
    }


AnyOrder = Order | IndexedOrder


def order_of(recipe: Recipe, corpus: Corpus) -> AnyOrder:
    return Order(recipe, corpus) if recipe.data.order == "rayapp" else IndexedOrder(recipe, corpus)
