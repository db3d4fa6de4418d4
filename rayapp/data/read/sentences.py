"""Reads the sentences of a record: a line, prose, CoNLL-U, or the paper's tagged JSON."""

import re
from typing import Any

from rayapp.data.read.conllu import Sentence, Word
from rayapp.data.read.formats import Unreadable, text_of, value_in

_BREAK = re.compile(r"""(?<=[.!?])(["'”’)\]]*)[ \t]+(?=["'“‘(\[]*[A-Z0-9])""")
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|[A-HJ-Z])\.$")
_LONGEST_ABBREVIATION = 6


def sentences_in(record: Any, column: str, whole_lines: bool, needs_tags: bool) -> list[Sentence]:
    """With `whole_lines`, a text is one sentence. Otherwise it is prose, and is split."""
    if isinstance(record, Sentence):
        return [record]
    if isinstance(record, dict) and "sent_annotations" in record:
        return _tagged(record["sent_annotations"], needs_tags)
    if needs_tags:
        raise Unreadable("a hop language needs tagged words, as CoNLL-U or with 'sent_annotations'")
    if isinstance(record, dict):
        record = value_in(record, column) or ""
    text = text_of(record, column)
    return [Sentence(one) for one in ([text.strip()] if whole_lines else _cut(text)) if one]


def _cut(prose: str) -> list[str]:
    sentences = []
    for line in prose.splitlines():
        start = 0
        for found in _BREAK.finditer(line):
            if not _ABBREVIATION.search(line, max(0, found.start() - _LONGEST_ABBREVIATION), found.start()):
                sentences.append(line[start : found.end(1)].strip())
                start = found.end()
        sentences.append(line[start:].strip())
    return sentences


def _tagged(annotations: Any, needs_tags: bool) -> list[Sentence]:
    try:
        return [
            Sentence(
                text_of(one["sent_text"], "sent_text"),
                tuple(map(_word, one["word_annotations"])) if needs_tags else (),
            )
            for one in annotations
        ]
    except (KeyError, TypeError):
        raise Unreadable(
            "'sent_annotations' is a list of objects with 'sent_text' and 'word_annotations', "
            "which lists objects with 'text', 'lemma' and 'feats'"
        ) from None


def _word(word: Any) -> Word:
    form = text_of(word["text"], "text")
    return Word(form, *(text_of(word.get(key) or "", key) for key in ("lemma", "feats")))
