"""Cuts one split of one corpus into samples, and shuffles them."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayapp.errors import UserError
from rayapp.recipe.blend_strings import split_numbers


class SampleFormat(NamedTuple):
    length: int
    extra: int = 1
    """The number of tokens that a sample shares with the next."""
    keep_tail: bool = False
    cut_once: bool = False
    """For `order: documents`: sequences are shuffled and cut once. Each epoch reshuffles the samples."""


class SampleCounts(NamedTuple):
    epochs: int
    samples: int
    final_epoch_start: int | None
    """The first sample of a final epoch that is shuffled separately, if there is one."""


class Pieces(NamedTuple):
    """The spans of the corpus that make up some samples, in order."""

    starts: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    """The number of spans in each sample."""


def split_ranges(split: str, sequences: int) -> list[range | None]:
    try:
        numbers = [float(number) for number in split_numbers(split)]
    except ValueError:
        numbers = []
    if len(numbers) > 3 or not sum(numbers):
        raise UserError(f"A split is up to three numbers, not all 0, as in '969,30,1', not {split!r:.60}.")
    edges = itertools.accumulate(normalised([*numbers, 0, 0][:3]).tolist(), initial=0.0)
    return [
        range(round(low * sequences), round(high * sequences)) if high > low else None
        for low, high in itertools.pairwise(edges)
    ]


def normalised(numbers: np.ndarray | Sequence[float]) -> np.ndarray:
    array = np.array(numbers, np.float64)
    return array / array.sum()


def count_samples(tokens: int, requested: int | None, format: SampleFormat, what: str) -> SampleCounts:
    """Counts the epochs and samples needed for `requested` samples. `what` names the split in an error."""
    length, extra = format.length, format.extra
    in_one = max(0, -(-(tokens - extra) // length) if format.keep_tail else (tokens - extra) // length)
    if not requested:
        return SampleCounts(1, in_one, None)
    if not (in_one if format.cut_once else tokens):
        raise UserError(f"{what} has {tokens:,} tokens and so gives no sample. Give it a larger share.")
    if format.cut_once:
        epochs = -(-requested // in_one)
        return SampleCounts(epochs, epochs * in_one, None)
    epochs = -(-(requested * length + extra) // tokens)
    count = count_samples(epochs * tokens, None, format, what).samples
    before = ((epochs - 1) * tokens - extra) // length
    separate = epochs > 1 and requested - before < int(0.8 * ((tokens - extra) // length))
    return SampleCounts(epochs, count, before if separate else None)


class Samples:
    def __init__(
        self, lengths: np.ndarray, ids: range, sizes: SampleCounts, format: SampleFormat, seed: int
    ) -> None:
        """`lengths` covers all of the corpus's sequences, and `ids` selects those of the split."""
        self._lengths, self.format = lengths, format
        epoch: np.ndarray = np.arange(ids.start, ids.stop, dtype=_index_type(ids.stop))
        shuffle = _shuffle_once if format.cut_once else _shuffle_as_megatron
        self.document_index, self.shuffle_index = shuffle(epoch, sizes, seed)
        self._ends = np.cumsum(lengths.take(self.document_index), dtype=np.int64)
        self._file_ends = np.cumsum(lengths[: ids.stop], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.shuffle_index)

    @functools.cached_property
    def sample_index(self) -> np.ndarray:
        """Megatron's third index. It is built only for users who ask, since `pieces` searches instead."""
        length, extra = self.format.length, self.format.extra
        starts = np.minimum(np.arange(len(self) + 1) * length, self._ends[-1] - extra)
        places = np.searchsorted(self._ends, starts + extra)
        places[0] = 0
        return np.stack([places, starts - np.concatenate([[0], self._ends])[places]], 1)

    def pieces(self, items: np.ndarray) -> Pieces:
        """Finds where in the corpus the tokens of these samples lie."""
        begins = self.shuffle_index[items].astype(np.int64) * self.format.length
        ends = np.minimum(begins + self.format.length + self.format.extra, self._ends[-1])
        first = np.searchsorted(self._ends, begins, "right")
        counts = np.searchsorted(self._ends, ends) - first + 1
        places = concatenated_ranges(first, counts)
        sequences, sequence_ends = self.document_index[places], self._ends[places]
        lows = np.maximum(sequence_ends - self._lengths[sequences], np.repeat(begins, counts))
        highs = np.minimum(sequence_ends, np.repeat(ends, counts))
        return Pieces(self._file_ends[sequences] - (sequence_ends - lows), highs - lows, counts)


def concatenated_ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenates `range(first, first + count)` for each pair."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _shuffle_as_megatron(epoch: np.ndarray, sizes: SampleCounts, seed: int) -> tuple[np.ndarray, np.ndarray]:
    if seed >= 1 << 32:
        raise UserError(f"Megatron's generator takes a seed below 2**32, not {seed}.")
    generator = np.random.RandomState(seed)
    documents = np.tile(epoch, sizes.epochs)
    samples = np.arange(sizes.samples, dtype=_index_type(sizes.samples))
    parts = [documents, samples]
    if (final := sizes.final_epoch_start) is not None:
        parts = [*np.split(documents, [len(documents) - len(epoch)]), *np.split(samples, [final])]
    for part in parts:
        generator.shuffle(part)
    return documents, samples


def _shuffle_once(epoch: np.ndarray, sizes: SampleCounts, seed: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(seed)
    generator.shuffle(epoch)
    per_epoch = sizes.samples // sizes.epochs
    return epoch, np.concatenate([generator.permutation(per_epoch) for _ in range(sizes.epochs)])


def _index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 1 << 31 else np.int64
