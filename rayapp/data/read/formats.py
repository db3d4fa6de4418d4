"""One parser for each text-based format: a stream of text in, records with their line numbers out."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pydantic_core

from rayapp.data.read.field_paths import first_steps, json_or_itself, value_at
from rayapp.errors import brief

MAX_RECORD_CHARS = 32 << 20
# A longer text file becomes several documents: tokenizers need many times a document's size in memory.
MAX_DOCUMENT_CHARS = 4 << 20

TOO_LONG = f"this record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
# Remedies that name a recipe's keys are constants, since `tabular` replaces them with its flags.
OR_EXCLUDE = "or leave it out with 'exclude'"
SET_JSON = "set the source's 'format' to json"
NOT_TEXT = f"this is not UTF-8 text, or holds a NUL. Save the file as UTF-8, {OR_EXCLUDE}"
COPY_AGAIN = "Copy or download it again or, if it is a part that was cut by size, join the parts with `cat`"
_SQUAD = re.compile(r'\{[^\[]*"data"\s*:\s*\[\s*\{.*?"paragraphs"\s*:', re.DOTALL)
_BAD_ARTICLE = "a SQuAD article has 'paragraphs', each with 'context' and a list of 'qas'"
_UNDECODED = re.compile("[\ud800-\udfff]")
_NO_ID = re.compile(r"[^0-9\s]\S*|[0-9]{10,}", re.ASCII)


class Document(NamedTuple):
    line: int
    text: str


class Fields(NamedTuple):
    """A whole record. The parsers give these when no column is named."""

    line: int
    value: Any


class BadRecord(NamedTuple):
    line: int
    cause: str


# The kinds of bad record to which the reader can add advice about the whole file.
class NotText(BadRecord): ...


class NotJson(BadRecord): ...


class WrongFieldCount(BadRecord): ...


class LacksField(BadRecord): ...


class Unreadable(Exception):
    """Says why a record is bad. It is raised by code that does not know the record's line."""

    def at(self, line: int) -> BadRecord:
        return (LacksField if isinstance(self, MissingField) else BadRecord)(line, str(self))


class MissingField(Unreadable):
    """A record lacks the fields that are needed of it."""


class BadFile(Exception):
    """The line and the cause of an error that leaves the rest of a file unreadable, and so cannot be skipped."""


Record = Document | Fields | BadRecord
Records = Iterator[Record]


def text_files(stream: IO[str]) -> Records:
    line = 1
    while block := stream.read(MAX_DOCUMENT_CHARS):
        rest = "" if block.endswith("\n") else _read_line(stream)
        block = block[: block.rfind("\n") + 1] if rest is None else block + rest
        yield plain_document(line, block)
        line += block.count("\n")
        if rest is None:
            yield BadRecord(line, TOO_LONG)
            _skip_line(stream)
            line += 1


def text_lines(stream: IO[str]) -> Records:
    for record in numbered_lines(stream):
        yield plain_document(*record) if isinstance(record, Document) else record


def text_paragraphs(stream: IO[str]) -> Records:
    first, lines, size = 0, [], 0
    for record in numbered_lines(stream):
        if isinstance(record, BadRecord):
            yield record
        elif not record.text.isspace():
            first = first if size else record.line
            if size <= MAX_RECORD_CHARS:
                lines.append(record.text)
                if (size := size + len(record.text)) > MAX_RECORD_CHARS:
                    lines = []
                    yield BadRecord(first, TOO_LONG)
        else:
            yield plain_document(first, "".join(lines))
            lines, size = [], 0
    yield plain_document(first, "".join(lines))


def json_lines(stream: IO[str], column: str | None) -> Records:
    for record in numbered_lines(stream):
        number, line = record
        if isinstance(record, BadRecord):
            yield record
        elif not line.isspace():
            try:
                # Files joined with `cat` carry their byte-order marks into the middle.
                value = pydantic_core.from_json(line.lstrip("\ufeff"), cache_strings="keys")
                yield field(number, value, column)
            except (ValueError, TypeError) as error:
                cause = "not valid JSON ({})".format(re.sub(r"line \d+ ", "", brief(error)))
                if line.strip() in ("[", "{"):
                    cause += f". For JSON that is spread over lines, {SET_JSON}"
                yield NotText(number, NOT_TEXT) if binary_at(line) >= 0 else NotJson(number, cause)


def json_values(stream: IO[str], column: str | None) -> Records:
    """The items of an array, or values one after another, without holding the file in memory."""
    window = _JsonWindow(stream)
    while window.peek():
        if column is None and window.begins_with(_SQUAD):
            yield from _squad_questions(window)
        else:
            for _ in window.members("]") if window.take("[") else [None]:
                yield checked(field(window.line, window.value(), column))


def _squad_questions(window: "_JsonWindow") -> Records:
    """A record for each question, on its article's line. The whole file is one value, and may be past the limit."""
    window.take("{")
    for _ in window.members("}"):
        key = window.value()
        if not window.take(":"):
            raise BadFile(window.line, "not valid JSON (expected ':')")
        if not (key == "data" and window.take("[")):
            window.value()
            continue
        for _ in window.members("]"):
            line, article = window.line, window.value()
            try:
                questions = [
                    {"title": article.get("title"), "context": paragraph["context"], **question}
                    for paragraph in article["paragraphs"]
                    for question in paragraph["qas"]
                ]
            except (AttributeError, KeyError, TypeError):
                yield BadRecord(line, _BAD_ARTICLE)
            else:
                yield from (Fields(line, question) for question in questions)


def find_column(names: Sequence[str], column: str) -> int | None:
    if column in names:
        return names.index(column)
    alike = [index for index, name in enumerate(names) if name.strip().casefold() == column.casefold()]
    return alike[0] if len(alike) == 1 else None


def columns_for(names: Sequence[str], column: str) -> list[str]:
    """The column that `column` names, or those that it may be a dotted path into."""
    if (index := find_column(names, column)) is not None:
        return [names[index]]
    return [name for name, rest in first_steps(names, column) if rest]


def found_names(names: Iterable[str]) -> str:
    return "(found: {})".format(", ".join(repr(name[:40]) for name in list(names)[:12]) or "none")


def no_column(names: Sequence[str], column: str) -> str:
    chat = not {"messages", "conversations", "instruction", "chosen"}.isdisjoint(names)
    hint = ", or train.objective for conversations" if chat else ""
    return f"there is no column {column!r} {found_names(names)}. Set the source's 'column' to the one with text{hint}"


def text_of(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise Unreadable(f"{field!r} should hold text, not {value!r:.60}")
    if not value.isascii() and _UNDECODED.search(value):
        raise Unreadable(f"{field!r} holds a lone surrogate, or bytes that are not UTF-8")
    return value


def cell(line: int, value: Any, column: str) -> Document | BadRecord:
    if isinstance(value, str | None):
        return Document(line, value or "")
    return BadRecord(line, f"{column!r} should hold text, not {value!r:.60}")


def field(line: int, record: Any, column: str | None) -> Record:
    """The text in a record's column or, with none named, the whole record."""
    if column is None:
        return Fields(line, record)
    if isinstance(record, str):
        return Document(line, record)
    if not isinstance(record, dict):
        return BadRecord(line, f"a record should be an object with {column!r}, not {record!r:.60}")
    try:
        return cell(line, value_in(record, column), column)
    except Unreadable as error:
        return error.at(line)


def value_in(record: dict[str, Any], column: str) -> Any:
    """The value of a column or dotted path, or None for a null. Raises MissingField if there is none."""
    if column in record:
        return record[column]
    names = list(record)
    if (index := find_column(names, column)) is not None:
        return record[names[index]]
    if "." in column and (value := value_at(record, column)) is not None:
        return value
    holders = list(_holders(record, column))
    steps = (holder[key] for _, holder, rest in holders for key, _ in first_steps(holder, rest))
    if "." in column and any(step in (None, "") for step in steps):
        return None
    prefix, holder, _ = holders[-1]
    raise MissingField(no_column([prefix + key for key in holder], column))


def _holders(record: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The objects that a path passes through, each with the path to it and the rest."""
    yield "", record, path
    for dot in re.finditer(r"\.", path):
        if isinstance(holder := json_or_itself(value_at(record, path[: dot.start()])), dict):
            yield path[: dot.end()], holder, path[dot.end() :]


def plain_document(line: int, text: str) -> Document | BadRecord:
    """Plain text without the blank lines around it. Its first line keeps its indentation."""
    if (position := binary_at(text)) >= 0:
        return NotText(line + text.count("\n", 0, position), NOT_TEXT)
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return Document(line + text.count("\n", 0, start), text[start : end if end >= 0 else None])


def checked(record: Record) -> Record:
    if isinstance(record, Document) and not record.text.isascii() and _UNDECODED.search(record.text):
        return NotText(record.line, NOT_TEXT)
    return record


def binary_at(text: str) -> int:
    """The position of the first undecoded byte, or of a NUL as in UTF-16. -1 if there is none."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return text.find("\0")


def numbered_lines(stream: IO[str]) -> Iterator[Document | BadRecord]:
    number = 0
    while (line := _read_line(stream)) != "":
        number += 1
        if line is None:
            yield BadRecord(number, TOO_LONG)
            _skip_line(stream)
        else:
            yield Document(number, line)


def _read_line(stream: IO[str]) -> str | None:
    """The next line, or None once it proves to be past the limit."""
    line = stream.readline(MAX_RECORD_CHARS + 1)
    return line if len(line) <= MAX_RECORD_CHARS or line.endswith("\n") else None


def _skip_line(stream: IO[str]) -> None:
    while (part := stream.readline(1 << 20)) and not part.endswith("\n"):
        pass


class _JsonWindow:
    """A position in a JSON text, of which only the current value and a little more is in memory."""

    _SPACE = re.compile(r"\s*")
    _OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+\Z', re.DOTALL)
    _READ_CHARS = 1 << 20
    _GLANCE_CHARS = 2048

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self._position, self._line = stream, "", 0, 1
        self._decoder = json.JSONDecoder()

    @property
    def line(self) -> int:
        self.peek()
        return self._line

    def peek(self) -> str:
        while True:
            self._advance(self._SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def begins_with(self, pattern: re.Pattern[str]) -> bool:
        if len(self._text) - self._position < self._GLANCE_CHARS:
            self._read_more()
        return bool(pattern.match(self._text, self._position, self._position + self._GLANCE_CHARS))

    def members(self, closing: str) -> Iterator[None]:
        """Yields once for each member of the array or object that has been opened, for the caller to read it."""
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise BadFile(self.line, f"not valid JSON (expected ',' or '{closing}')")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or self._OPEN_STRING.match(self._text, error.pos)
                if cut_off and len(self._text) - self._position > MAX_RECORD_CHARS:
                    raise BadFile(self._line, TOO_LONG) from None
                if cut_off and self._read_more():
                    continue
                binary = binary_at(self._text[error.pos : error.pos + 4]) >= 0
                line = self._line + self._text.count("\n", self._position, error.pos)
                raise BadFile(line, NOT_TEXT if binary else f"not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError) as error:
                raise BadFile(self._line, f"not usable JSON ({brief(error)})") from None
            self._advance(end)
            return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the cost of parsing a long value again and again linear.
        pending = len(self._text) - self._position
        more = self._stream.read(max(self._READ_CHARS, min(pending, MAX_RECORD_CHARS + 1 - pending)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def read_ids(vocab_size: int, text: str) -> np.ndarray:
    """Parse tokens that are written as decimal ids, as all text is for Megatron's null tokenizer."""
    if found := _NO_ID.search(text):
        raise Unreadable(f"token ids are whole numbers between spaces, and {found[0]!r:.40} is none")
    ids = np.array(text.split(), np.int64)
    if ids.max(initial=0) >= vocab_size:
        raise Unreadable(f"the id {ids.max()} lies outside the tokenizer's {vocab_size:,} tokens")
    return ids
