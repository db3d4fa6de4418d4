"""The words of many texts at once, as arrays. A Python loop over words would be ten times slower."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from rayapp.data.permutation import mix
from rayapp.data.read.rewriting import IDEOGRAPHS, UNSPACED_ALPHABETS

# Classes of characters. Those from _DIGIT on make up words.
_SYMBOL, _SPACE, _PUNCTUATION, _IGNORED, _DIGIT, _LETTER, _IDEOGRAPH, _UNSPACED = range(8)
_PROSE_MARKS = ".,;:!?'\"()-–—‘’“”„«»¿¡、。「」"
_CLASSIFIED = 0x32400
"""All later characters count as symbols."""
_BASE = 0x9E3779B97F4A7C15
_USUAL_LETTERS = 1 << 20


class Words:
    """A word is the letters and digits between spaces, without case or punctuation.

    Each Chinese or Japanese character is a word. Thai and its neighbours are cut about every four letters.
    """

    def __init__(self, texts: Sequence[str], punctuation_separates: bool = False) -> None:
        folded = [
            one.lower() if one.isascii() else unicodedata.normalize("NFKC", one).casefold() for one in texts
        ]
        codes = np.frombuffer("\n".join([*folded, ""]).encode("utf-32-le", "replace"), "<u4")
        self._classes = classes = _classes().take(codes, mode="clip")
        self._ends = np.cumsum([len(one) + 1 for one in folded])
        separates = classes <= _PUNCTUATION if punctuation_separates else classes == _SPACE
        self._gaps = np.cumsum(separates, dtype=np.int32)
        places = np.flatnonzero(classes >= _DIGIT)
        letters, kinds, gaps = codes[places].astype(np.uint64), classes[places], self._gaps[places]

        begins = np.ones(len(places), bool)
        begins[1:] = gaps[1:] != gaps[:-1]
        if kinds.max(initial=0) >= _IDEOGRAPH:
            # A cut depends on its two letters alone, so a passage has the same words wherever it stands.
            cut = (kinds[1:] == _UNSPACED) & (mix(letters[1:] << 21 | letters[:-1]) % 4 == 0)
            begins[1:] |= cut | (kinds[1:] == _IDEOGRAPH) | (kinds[:-1] == _IDEOGRAPH)
        starts = np.flatnonzero(begins)
        self._kinds, self._word_gaps = kinds, gaps[starts]

        self.bounds = np.r_[0, np.searchsorted(places[starts], self._ends)]
        """The number of each text's first word, and then that of all words."""
        self.counts = np.diff(self.bounds)
        self.text_of = np.repeat(np.arange(len(texts)), self.counts)
        self.letters_before = np.r_[starts, len(places)]
        """For each word, and for the end."""

        # With sums of a polynomial, any run of words is hashed in constant time.
        powers, inverses = _powers(max(_USUAL_LETTERS, 1 << len(places).bit_length()))
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(letters * powers[: len(places)], out=sums[1:])
        self._sums, self._inverses = sums[self.letters_before], inverses[self.letters_before]

    def hashes(self, firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """A hash of the letters of each run of words."""
        return mix((self._sums[ends] - self._sums[firsts]) * self._inverses[firsts])

    def hashes_with_spaces(self, firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """As `hashes`, but `11 2` is not `1 12`."""
        count = len(self.text_of)
        powers, inverses = _powers(max(_USUAL_LETTERS, 1 << int(self.letters_before[-1]).bit_length()))
        sums = np.zeros(count + 1, np.uint64)
        np.cumsum(self.runs(1)[1] * powers[:count], out=sums[1:])
        return mix((sums[ends] - sums[firsts]) * inverses[firsts])

    def runs(self, length: int, among: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The first word and the hash of each run of words that lies within one text."""
        firsts = np.arange(len(self.text_of)) if among is None else among
        firsts = firsts[firsts + length <= self.bounds[1:][self.text_of[firsts]]]
        return firsts, self.hashes(firsts, firsts + length)

    def per_text(self, words: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Count some words, or add up their weights, for each text."""
        return np.bincount(self.text_of[words], weights, len(self.counts))

    @property
    def letters(self) -> np.ndarray:
        return np.diff(self.letters_before[self.bounds])

    def alphabetic(self) -> np.ndarray:
        """For each text, how many words have a letter."""
        digits = np.flatnonzero(self._kinds == _DIGIT)
        words, counts = np.unique(
            np.searchsorted(self.letters_before, digits, "right") - 1, return_counts=True
        )
        return self.counts - self.per_text(words[counts == np.diff(self.letters_before)[words]])

    def unspaced(self) -> np.ndarray:
        """For each text, whether most words are of a script without spaces."""
        words = np.flatnonzero(self._kinds[self.letters_before[:-1]] >= _IDEOGRAPH)
        return 2 * self.per_text(words) > self.counts

    def lone_symbols(self) -> np.ndarray:
        """For each text, how many things between spaces have a symbol such as `|` or `$`, and are no word."""
        places = np.flatnonzero(self._classes == _SYMBOL)
        gaps, firsts = np.unique(self._gaps[places], return_index=True)
        lone = places[firsts[~np.isin(gaps, self._word_gaps, kind="table")]]
        return np.bincount(np.searchsorted(self._ends, lone, "right"), minlength=len(self.counts))


@functools.cache
def _classes() -> np.ndarray:
    characters = "".join(map(chr, range(_CLASSIFIED)))
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT}
    classes = np.array(
        [by_category.get(unicodedata.category(one)[0], _SYMBOL) for one in characters], np.uint8
    )
    for pattern, kind in (IDEOGRAPHS, _IDEOGRAPH), (UNSPACED_ALPHABETS, _UNSPACED):
        for match in re.finditer(f"[{pattern}]+", characters):
            own = classes[match.start() : match.end()]
            own[own == _LETTER] = kind
    # Tibetan and Ethiopic have marks of their own for a space.
    # Accents that did not combine, and characters that show nothing.
    invisible = "\u00ad\u0300-\u036f\u200b-\u200f\u202a-\u202e\u2060\ufe00-\ufe0f\ufeff"
    for pattern, kind in (
        (r"\s\u0f0b\u1361", _SPACE),
        (re.escape(_PROSE_MARKS), _PUNCTUATION),
        (invisible, _IGNORED),
    ):
        classes[[match.start() for match in re.finditer(f"[{pattern}]", characters)]] = kind
    return classes


@functools.lru_cache(maxsize=1)
def _powers(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Powers of the base and of its inverse, modulo 2**64."""
    bases = _BASE, pow(_BASE, -1, 1 << 64)
    powers, inverses = (np.cumprod(np.full(count, base, np.uint64)) for base in bases)
    return powers, inverses
