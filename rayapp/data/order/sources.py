"""A source as numbered rows, some for training and some held out."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rayapp.data.megatron.order import Window
from rayapp.data.megatron.row_file import PIECE
from rayapp.data.permutation import key_of, permute
from rayapp.data.shards.corpus import HeldOut, Rows, Slice, SourceShards, TokenStream
from rayapp.errors import UserError
from rayapp.recipe import Data
from rayapp.recipe.data import shares_of

NOTHING_HELD_OUT = "1,0,0"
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
        self.identity: object = rows.id

    def train_row(self, index: int) -> NumberedRow:
        return NumberedRow(self._name, self.rows, index)

    def validation_row(self, index: int) -> NumberedRow:
        number = self.train_rows + permute(index, self.validation_rows, _SPLIT_KEY)
        return NumberedRow(self._name, self.rows, number)


class TextSource:
    """A source cut into blocks that do not overlap, each of them for training, validation or test.

    A block is a row, unless the run keeps what an earlier one held out with another sequence length.
    """

    def __init__(self, name: str, shards: SourceShards, data: Data) -> None:
        self._name, self._length = name, data.sequence_length
        self._stream = TokenStream(shards.train)
        self._own_validation = TokenStream(shards.validation) if shards.validation else None
        own = HeldOut(self._length, NOTHING_HELD_OUT if shards.validation else data.split)
        self._block, split = shards.held_out or own
        self._blocks, (_, validation, test) = self._stream.tokens // self._block, shares_of(split)
        self._validation_blocks = min(math.ceil(validation * self._blocks), max(0, self._blocks - 1))
        left = self._blocks - self._validation_blocks - math.floor(test * self._blocks)
        self._train_blocks = max(left, min(1, self._blocks))

        self.train_rows = self._train_blocks * self._block // self._length
        if shards.train and not self.train_rows:
            tokens = self._train_blocks * self._block or self._stream.tokens
            raise UserError(
                f"data.sources.{name} holds {tokens:,} tokens, less than one row of "
                f"{self._length:,}. Add text or lower data.sequence_length."
            )
        if self._own_validation:
            # A last, short row counts if it has a token to predict.
            self.validation_rows = math.ceil(Fraction(self._own_validation.tokens - 1, self._length))
            self._validation_length = self._length
        else:
            self.validation_rows = self._validation_blocks * max(1, self._block // self._length)
            self._validation_length = min(self._block, self._length)
        self.train_tokens = self.train_rows * self._length
        self.validation_tokens = self.validation_rows * self._validation_length
        self.identity: object = self._length, self._block, self._train_blocks

    def train_row(self, index: int) -> Row | Window:
        if self._block == self._length:
            start = self._block_start(index)
            return Row(self._name, self._stream, start, start + self._length)
        start, end = index * self._length, (index + 1) * self._length
        pieces = []
        while start < end:
            place, offset = divmod(start, self._block)
            length = min(end - start, self._block - offset)
            pieces.append((self._training_block_at(place) * self._block + offset, length, 0))
            start += length
        return Window(self._name, self._stream, np.array(pieces, PIECE))

    def validation_row(self, index: int) -> Row:
        if self._own_validation is None:
            part, block = divmod(index, self._validation_blocks)
            start = self._block_start(self._train_blocks + block) + part * self._length
            return Row(self._name, self._stream, start, start + self._validation_length)
        start = permute(index, self.validation_rows, _SPLIT_KEY) * self._length
        end = min(start + self._length, self._own_validation.tokens)
        return Row(self._name, self._own_validation, start, end)

    def _block_start(self, index: int) -> int:
        # Held-out blocks are spread over the source, whose files are often sorted by topic or language.
        return permute(index, self._blocks, _SPLIT_KEY) * self._block

    def _training_block_at(self, place: int) -> int:
        """Lines up the training blocks without gaps: each held-out one gives way to one from the source's end."""
        if permute(place, self._blocks, _SPLIT_KEY, inverse=True) >= self._train_blocks:
            # Following the shuffle leads each such place to a different block.
            while place < self._train_blocks:
                place = permute(place, self._blocks, _SPLIT_KEY)
        return place
