"""From one split of one corpus to its samples, in order."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from rayapp.errors import UserError
from rayapp.recipe.blend_strings import split_numbers


class Cutting(NamedTuple):
    length: int
    extra: int = 1
    """Tokens that a sample shares with the next."""
    keep_tail: bool = False
    once: bool = False
    """Not Megatron's: sequences are shuffled and cut once, and only the samples again for each epoch."""


class Sizes(NamedTuple):
    epochs: int
    samples: int
    cut: int | None
    """Samples before a final epoch that is shuffled apart."""


class Pieces(NamedTuple):
    """Of some samples, one after another."""

    starts: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    """For each sample."""


def split_ranges(split: str, sequences: int) -> list[range | None]:
    try:
        numbers = [float(number) for number in split_numbers(split)]
    except ValueError:
        numbers = []
    if len(numbers) > 3 or not sum(numbers):
        raise UserError(
            f"A split is up to three numbers, not all 0, as in '969,30,1', and not {split!r:.60}."
        )
    edges = itertools.accumulate(normalised([*numbers, 0, 0][:3]).tolist(), initial=0.0)
    return [
        range(round(low * sequences), round(high * sequences)) if high > low else None
        for low, high in itertools.pairwise(edges)
    ]


def normalised(numbers: np.ndarray | list[float] | list[int]) -> np.ndarray:
    array = np.array(numbers, np.float64)
    return array / array.sum()


def sizes_of(tokens: int, requested: int | None, cutting: Cutting, what: str) -> Sizes:
    """`what` names the split in an error."""
    length, extra = cutting.length, cutting.extra
    in_one = max(0, -(-(tokens - extra) // length) if cutting.keep_tail else (tokens - extra) // length)
    if not requested:
        return Sizes(1, in_one, None)
    if not (in_one if cutting.once else tokens):
        raise UserError(f"{what} has {tokens:,} tokens and so gives no sample. Give it a larger share.")
    if cutting.once:
        epochs = -(-requested // in_one)
        return Sizes(epochs, epochs * in_one, None)
    epochs = -(-(requested * length + extra) // tokens)
    count = sizes_of(epochs * tokens, None, cutting, what).samples
    before = ((epochs - 1) * tokens - extra) // length
    separate = epochs > 1 and requested - before < int(0.8 * ((tokens - extra) // length))
    return Sizes(epochs, count, before if separate else None)


class Samples:
    def __init__(self, lengths: np.ndarray, ids: range, sizes: Sizes, cutting: Cutting, seed: int) -> None:
        """`lengths` are of all the corpus's sequences, and `ids` those of the split."""
        self._lengths, self._cutting = lengths, cutting
        epoch: np.ndarray = np.arange(ids.start, ids.stop, dtype=_index_type(ids.stop))
        shuffle = _shuffle_once if cutting.once else _shuffle_as_megatron
        self.document_index, self.shuffle_index = shuffle(epoch, sizes, seed)
        self._ends = np.cumsum(lengths.take(self.document_index), dtype=np.int64)
        self._file_ends = np.cumsum(lengths[: ids.stop], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.shuffle_index)

    @functools.cached_property
    def sample_index(self) -> np.ndarray:
        """Megatron's third index. `pieces` searches instead."""
        length, extra = self._cutting.length, self._cutting.extra
        starts = np.minimum(np.arange(len(self) + 1) * length, self._ends[-1] - extra)
        places = np.searchsorted(self._ends, starts + extra)
        places[0] = 0
        return np.stack([places, starts - np.concatenate([[0], self._ends])[places]], 1)

    def pieces(self, items: np.ndarray) -> Pieces:
        """Where in the corpus the tokens of these items lie."""
        begins = self.shuffle_index[items].astype(np.int64) * self._cutting.length
        ends = np.minimum(begins + self._cutting.length + self._cutting.extra, self._ends[-1])
        first = np.searchsorted(self._ends, begins, "right")
        counts = np.searchsorted(self._ends, ends) - first + 1
        places = runs_from(first, counts)
        sequences, sequence_ends = self.document_index[places], self._ends[places]
        lows = np.maximum(sequence_ends - self._lengths[sequences], np.repeat(begins, counts))
        highs = np.minimum(sequence_ends, np.repeat(ends, counts))
        return Pieces(self._file_ends[sequences] - (sequence_ends - lows), highs - lows, counts)


def runs_from(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each first number and those after it, end to end."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _shuffle_as_megatron(epoch: np.ndarray, sizes: Sizes, seed: int) -> tuple[np.ndarray, np.ndarray]:
    if seed >= 1 << 32:
        raise UserError(f"Megatron's generator takes a seed below 2**32, not {seed}.")
    generator = np.random.RandomState(seed)
    documents, samples = (
        np.tile(epoch, sizes.epochs),
        np.arange(sizes.samples, dtype=_index_type(sizes.samples)),
    )
    parts = [documents, samples]
    if sizes.cut is not None:
        parts = [*np.split(documents, [len(documents) - len(epoch)]), *np.split(samples, [sizes.cut])]
    for part in parts:
        generator.shuffle(part)
    return documents, samples


def _shuffle_once(epoch: np.ndarray, sizes: Sizes, seed: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(seed)
    generator.shuffle(epoch)
    return epoch, np.concatenate(
        [generator.permutation(sizes.samples // sizes.epochs) for _ in range(sizes.epochs)]
    )


def _index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 1 << 31 else np.int64
