"""Reads the sentences of a record: a line, prose, CoNLL-U, or the paper's tagged JSON."""

import re
from typing import IO, Any, NamedTuple

from rayapp.data.read.formats import (
    BadRecord,
    Document,
    Fields,
    Record,
    Records,
    Unreadable,
    text_of,
    text_paragraphs,
    value_in,
)

_TEXT = re.compile(r"#\s*text\s*=(.*)")
_BAD_LINE = "a line of CoNLL-U has a number and nine more columns, separated by tabs"
_BREAK = re.compile(r"""(?<=[.!?])(["'”’)\]]*)[ \t]+(?=["'“‘(\[]*[A-Z0-9])""")
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|[A-HJ-Z])\.$")
_LONGEST_ABBREVIATION = 6


class Word(NamedTuple):
    form: str
    lemma: str
    features: str


class Sentence(NamedTuple):
    text: str
    words: tuple[Word, ...] = ()


def conllu_sentences(stream: IO[str], whole: bool) -> Records:
    for block in text_paragraphs(stream):
        yield _conllu_sentence(block, whole) if isinstance(block, Document) and block.text else block


def _conllu_sentence(block: Document, whole: bool) -> Record:
    """Parse a block of lines as a Sentence if `whole`, and otherwise as a document of its text."""
    words: list[Word] = []
    text, spelled, spelled_until = None, [], 0
    for number, line in enumerate(block.text.split("\n"), block.line):
        if (line := line.lstrip("\ufeff")).startswith("#"):
            text = found[1].strip() if (found := _TEXT.match(line)) else text
            continue
        cells = line.strip().split("\t")
        if len(cells) != 10 or not re.fullmatch("[0-9]{1,9}([-.][0-9]{1,9})?", cells[0]):
            return BadRecord(number, _BAD_LINE)
        first, _, last = cells[0].partition("-")
        if "." in first:
            continue
        if not last and int(first) != len(words) + 1:
            return BadRecord(number, f"word {len(words) + 1} is due here. A blank line ends a sentence")
        if int(first) > spelled_until:  # A range is spelled as one, and its words are not.
            spelled.append(cells[1] + " " * ("SpaceAfter=No" not in cells[9]))
            spelled_until = int(last or first)
        if not last:
            words.append(Word(cells[1], *("" if cell == "_" else cell for cell in (cells[2], cells[5]))))
    text = text or "".join(spelled).strip()
    return Fields(block.line, Sentence(text, tuple(words))) if whole and words else Document(block.line, text)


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
