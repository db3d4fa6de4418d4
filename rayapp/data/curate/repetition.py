"""How much of a document repeats itself, by lines, paragraphs and runs of words."""

import re

import numpy as np

from rayapp.data.curate.documents import Batch
from rayapp.data.curate.measure import Columns, Measure, ratio
from rayapp.data.curate.words import Words
from rayapp.data.permutation import mix

_TOP_LENGTHS, _DUPLICATE_LENGTHS = range(2, 5), range(5, 11)
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


class LineRepetition(Measure):
    signals = (
        "duplicate_lines",
        "duplicate_line_characters",
        "duplicate_paragraphs",
        "duplicate_paragraph_characters",
    )

    def __call__(self, batch: Batch) -> Columns:
        paragraphs = [list(filter(None, map(str.strip, _BLANK_LINE.split(text)))) for text in batch.texts]
        columns, sizes = {}, list(map(len, batch.texts))
        for unit, parts in ("line", batch.text_lines), ("paragraph", paragraphs):
            counts, characters = zip(*map(_repeats, parts), strict=True)
            columns[f"duplicate_{unit}s"] = ratio(counts, list(map(len, parts)))
            columns[f"duplicate_{unit}_characters"] = ratio(characters, sizes)
        return columns


def _repeats(parts: list[str]) -> tuple[int, int]:
    """The number and the characters of the parts that equal an earlier one."""
    if len(distinct := set(parts)) == len(parts):
        return 0, 0
    return len(parts) - len(distinct), sum(map(len, parts)) - sum(map(len, distinct))


class WordRepetition(Measure):
    signals = (*(f"top_{n}gram" for n in _TOP_LENGTHS), *(f"duplicate_{n}grams" for n in _DUPLICATE_LENGTHS))

    def __call__(self, batch: Batch) -> Columns:
        words, sizes = batch.words, list(map(len, batch.texts))
        columns, candidates = {}, None
        for length, signal in enumerate(self.signals, _TOP_LENGTHS.start):
            firsts, is_new = _repeated_runs(words, length, candidates)
            characters = _most_repeated if length in _TOP_LENGTHS else _in_repeats
            columns[signal] = ratio(characters(words, length, firsts, is_new), sizes)
            # A longer run repeats only if the two shorter ones within it do.
            candidates = np.sort(firsts)
            candidates = candidates[:-1][np.diff(candidates) == 1]
        return columns


def _repeated_runs(words: Words, length: int, candidates: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The first words of the runs that occur more than once in their text, with equal ones together.

    The second array marks the earliest of each kind.
    """
    firsts, hashes = words.runs(length, candidates)
    hashes ^= mix(np.arange(len(words.counts), dtype=np.uint64))[words.text_of[firsts]]
    # With the position in the hash's low bits, a plain sort serves, which is several times as fast as argsort.
    bits = len(words.text_of).bit_length()
    ordered = np.sort(hashes >> bits << bits | firsts.astype(np.uint64))
    is_new = np.ones(len(ordered) + 1, bool)
    is_new[1:-1] = (ordered[1:] ^ ordered[:-1]) >> bits != 0
    repeated = ~(is_new[:-1] & is_new[1:])
    return (ordered[repeated] & (1 << bits) - 1).astype(np.int64), is_new[:-1][repeated]


def _most_repeated(words: Words, length: int, firsts: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """For each text, the characters in all occurrences of its commonest run, with the spaces inside them."""
    earliest, counts = firsts[is_new], np.diff(np.flatnonzero(is_new), append=len(firsts))
    sizes = words.letters_before[earliest + length] - words.letters_before[earliest] + length - 1
    best = np.zeros(len(words.counts), np.int64)
    np.maximum.at(best, words.text_of[earliest], counts << 32 | sizes)
    return (best >> 32) * (best & 0xFFFFFFFF)


def _in_repeats(words: Words, length: int, firsts: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """For each text, the letters in runs that repeat an earlier one. Where runs overlap, a letter counts once."""
    starts = np.sort(firsts[~is_new])
    ends = np.minimum(starts + length, np.r_[starts[1:], len(words.text_of)])
    return words.per_text(starts, words.letters_before[ends] - words.letters_before[starts])
