"""The sentences of a CoNLL-U file."""

import re
from typing import IO, NamedTuple

from rayapp.data.read.formats import BadRecord, Document, Fields, Record, Records, text_paragraphs

_TEXT = re.compile(r"#\s*text\s*=(.*)")
_BAD_LINE = "a line of CoNLL-U has a number and nine more columns, separated by tabs"


class Word(NamedTuple):
    form: str
    lemma: str
    features: str


class Sentence(NamedTuple):
    text: str
    words: tuple[Word, ...] = ()


def sentences(stream: IO[str], whole: bool) -> Records:
    for block in text_paragraphs(stream):
        yield _sentence(block, whole) if isinstance(block, Document) and block.text else block


def _sentence(block: Document, whole: bool) -> Record:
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
