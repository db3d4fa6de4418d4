"""The signals that the rules of Gopher, C4 and FineWeb judge a document's quality by."""

import functools
import re

import numpy as np

from rayapp.data.curate.documents import Batch
from rayapp.data.curate.measure import Columns, Measure, ratio
from rayapp.data.curate.words import Words
from rayapp.data.read.rewriting import LINE_END, SENTENCE_ENDS

_STOP_WORDS = "the be to of and that have with"
_BULLETS = tuple("•‣◦▪●■*-–")
_ELLIPSES = "...", "…"
_SHORT_LINE_CHARS = 30
# A full stop within a line ends a sentence only before a space. Thai and Lao put a space between sentences.
_SENTENCE_BREAK = re.compile(
    rf"""[.!?]["'”’)]* +[^a-z\s]|[{SENTENCE_ENDS[3:]}].|[\u0e00-\u0eff] [\u0e00-\u0eff]"""
)


class GopherQuality(Measure):
    signals = (
        "mean_word_length",
        "hash_ratio",
        "ellipsis_ratio",
        "bullet_lines",
        "ellipsis_lines",
        "alphabetic_words",
        "stop_words",
    )

    def __call__(self, batch: Batch) -> Columns:
        words, texts, lines = batch.words, batch.texts, batch.text_lines
        line_counts = list(map(len, lines))
        return {
            "mean_word_length": ratio(words.letters, words.counts),
            "hash_ratio": ratio([text.count("#") for text in texts], words.counts),
            "ellipsis_ratio": ratio([sum(map(text.count, _ELLIPSES)) for text in texts], words.counts),
            "bullet_lines": ratio(
                [sum(line.startswith(_BULLETS) for line in own) for own in lines], line_counts
            ),
            "ellipsis_lines": ratio(
                [sum(line.endswith(_ELLIPSES) for line in own) for own in lines], line_counts
            ),
            "alphabetic_words": ratio(words.alphabetic(), words.counts + words.lone_symbols()),
            "stop_words": np.count_nonzero(stop_word_counts(words), axis=0).astype(np.uint8),
        }


class C4Quality(Measure):
    signals = ("lorem_ipsum", "curly_brackets", "sentences")

    def __call__(self, batch: Batch) -> Columns:
        counts = {
            "lorem_ipsum": [text.lower().count("lorem ipsum") for text in batch.texts],
            "curly_brackets": [text.count("{") for text in batch.texts],
            "sentences": [
                len(own) + len(_SENTENCE_BREAK.findall("\n".join(own))) for own in batch.text_lines
            ],
        }
        return {name: np.array(values, np.uint32) for name, values in counts.items()}


class FineWebQuality(Measure):
    signals = ("punctuated_lines", "short_lines", "newline_ratio")

    def __call__(self, batch: Batch) -> Columns:
        lines = batch.text_lines
        line_counts = list(map(len, lines))
        punctuated = [len(LINE_END.findall("".join(line[-1] for line in own))) for own in lines]
        return {
            "punctuated_lines": ratio(punctuated, line_counts),
            "short_lines": ratio(
                [sum(_width(line) <= _SHORT_LINE_CHARS for line in own) for own in lines], line_counts
            ),
            "newline_ratio": ratio([text.strip().count("\n") for text in batch.texts], batch.words.counts),
        }


def _width(line: str) -> int:
    """A Chinese character says as much as about three letters, and has three bytes."""
    return len(line) if line[0] < "\u3000" else len(line.encode(errors="replace"))


def stop_word_counts(words: Words) -> np.ndarray:
    """How often each of Gopher's stop words occurs in each text."""
    _, hashes = words.runs(1)
    return np.stack([words.per_text(np.flatnonzero(hashes == one)) for one in _stop_word_hashes()])


@functools.cache
def _stop_word_hashes() -> np.ndarray:
    return Words([_STOP_WORDS]).runs(1)[1]
