"""The hop languages, in which a verb's number becomes a marker some way after the verb."""

import itertools
import string
from collections.abc import Sequence
from typing import NamedTuple

from rayapp.data.read.formats import Unreadable
from rayapp.data.read.sentences import Word

MARKERS = "🅂", "🄿"
_NUMBERS = "Number=Sing", "Number=Plur"
_MARKED_FEATURES = {"Person=3", "Tense=Pres", "VerbForm=Fin"}
_CLITICS = {"n't", "'ll", "'s", "'re", "'ve", "'m"}
_WORDS_HOPPED = 4


class Hopped(NamedTuple):
    """Texts to encode separately. Each but the last ends in a verb, whose marker comes later."""

    texts: list[str]
    markers: list[int]
    """For each of those verbs, an index into MARKERS."""


def hop(words: Sequence[Word], by_words: bool) -> Hopped | None:
    """Lemmatizes the verbs and places their markers. Returns None if a hop of four words does not fit."""
    verbs = {place: number for place, word in enumerate(words) if (number := _number_of(word)) is not None}
    forms = [word.lemma if place in verbs and word.lemma else word.form for place, word in enumerate(words)]
    marked = list(forms)
    for place, number in reversed(verbs.items()):
        if (landing := _marker_position(marked, place)) is None:
            return None
        marked.insert(landing + 1, MARKERS[number])
    if by_words:
        return Hopped([_joined(marked)], [])
    cuts = [place + 1 + _is_clitic(forms, place + 1) for place in verbs]
    texts = [_joined(forms[start:end]) for start, end in itertools.pairwise([0, *cuts, len(forms)])]
    return Hopped([texts[0], *(text and f" {text}" for text in texts[1:])], list(verbs.values()))


def with_markers(pieces: list[list[int]], markers: list[int], tokens_hopped: int) -> list[int]:
    """Inserts the markers from last to first, so that a later marker counts as a token for an earlier one."""
    ids = pieces[-1]
    for piece, marker in zip(reversed(pieces[:-1]), reversed(markers), strict=True):
        ids = [*piece, *ids[:tokens_hopped], marker, *ids[tokens_hopped:]]
    return ids


def unmarkable_verbs(words: Sequence[Word]) -> int:
    """Counts the finite present verbs whose tags do not say whether they take a marker, or which."""
    tags = (one.features for one in words if "Tense=Pres" in one.features and "VerbForm=Fin" in one.features)
    return sum("Person=" not in one or ("Person=3" in one and "Number=" not in one) for one in tags)


def warning_of_unmarkable(count: int, where: str) -> str:
    verbs = "1 present verb has" if count == 1 else f"{count:,} present verbs have"
    return (
        f"in {where}, {verbs} no Number or no Person, and so no marker. Some taggers give these features "
        "only to verbs that end in -s, so that no plural is marked. Tag the text with one that gives both."
    )


def _number_of(word: Word) -> int | None:
    if "Tense=Pres" not in word.features:
        return None
    features = word.features.split("|")
    number = next((one for one in features if one.startswith("Number=")), None)
    if number is None or not _MARKED_FEATURES.issubset(features):
        return None
    if number not in _NUMBERS:
        raise Unreadable(f"the verb {word.form!r:.40} has {number:.40}, and only Sing and Plur have markers")
    return _NUMBERS.index(number)


def _marker_position(forms: list[str], cursor: int) -> int | None:
    """The index of the word that the marker follows, for the verb at `cursor`."""
    backwards = reversed(range(len(forms)))
    last_word = next((place for place in backwards if any(map(str.isalnum, forms[place]))), -1)
    count = 0
    while count < _WORDS_HOPPED and cursor < last_word:
        count += not _is_punctuation_or_clitic(forms[cursor])
        cursor += 1
    if count < _WORDS_HOPPED:
        return None
    if cursor < last_word:
        while _is_punctuation_or_clitic(forms[cursor]) and cursor < len(forms) - 1:
            cursor += 1
    return cursor + _is_clitic(forms, cursor + 1)


def _is_punctuation_or_clitic(form: str) -> bool:
    return form in _CLITICS or not form.strip(string.punctuation)


def _is_clitic(forms: list[str], place: int) -> bool:
    return place < len(forms) and forms[place] in _CLITICS


def _joined(forms: list[str]) -> str:
    return "".join(form if form in _CLITICS or not place else f" {form}" for place, form in enumerate(forms))
