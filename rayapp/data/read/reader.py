"""The one reader of all formats. It gives the records of a part of a file, with their line numbers."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from rayapp import storage
from rayapp.data.read import columnar, delimited, file_types, formats, sentences, wet
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.compression import decompressed
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import BadFile, BadRecord, Document, Fields, Record, Records, Unreadable
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError, brief
from rayapp.recipe import objectives

_TITLE_LINES = 10
# Enough bytes to hold more than the longest record, in any script.
_SEARCH_BYTES = 4 * (formats.MAX_RECORD_CHARS + 1)
# What each kind of record is called in shards' names. These never change.
_STORED_NAMES = dict(conversations="sft", pairs="dpo", whole_pairs="reward", labelled="kto", prompts="grpo")


@dataclass(frozen=True)
class ExampleOptions:
    """How records become the examples of an objective."""

    records: objectives.Records
    columns: tuple[tuple[str, str | None], ...] = ()
    """Pairs of our name, and the record's name or dotted path."""
    system: str | None = None
    answers: tuple[tuple[str, bool], ...] = ()
    """The fields that rewards compare with, and whether as numbers."""
    carried: tuple[str, ...] = ()
    """Fields to keep beside the tokens."""
    question_tokens: int | None = None
    """The most tokens for a SQuAD question and its answer. Its passage is shortened to fit."""
    tools: str | None = None
    """As JSON, the tools of prompts that list none themselves."""
    chat: bool = False
    """Whether a prompt that is text is the user's turn. Only `generate` sets it, which makes no shards."""
    objective: str = "sft"
    """The objective's name, for messages only."""

    @property
    def identity(self) -> tuple[Any, ...]:
        """Part of a shard's name."""
        rules = _STORED_NAMES[self.records], self.columns, self.system, self.answers, self.carried
        return (*rules, *filter(None, (self.question_tokens, self.tools)))


@dataclass(frozen=True)
class ReadOptions:
    column: str = "text"
    documents: str = "file"
    skip_bad_records: bool = False
    quotes: bool = True
    examples: ExampleOptions | None = None
    """If set, records are read whole, as examples."""
    perturbation: str | None = None
    """If set, records are read as sentences."""
    fields: bool = False
    """Whether records are read whole in any case."""
    may_skip: bool = True
    """Whether the user has the choice of skipping bad records."""
    header: tuple[str, ...] = ()
    """The columns of tables that do not name them."""
    transform: Transform | None = None
    with_records: bool = False
    """Whether each text of a column comes as a pair with its whole record."""

    @property
    def whole(self) -> bool:
        return bool(self.examples or self.perturbation or self.fields)

    def by_line(self, file: InputFile) -> bool:
        """Whether each line of text is a document."""
        of_sentences = self.perturbation and self.documents == "file"
        return file.format == "ids" or (
            file.format == "text" and bool(of_sentences or self.documents == "line")
        )


@dataclass(frozen=True, slots=True)
class Span:
    """A whole file, or from `start` to `end`: row groups of Parquet, bytes of anything else."""

    file: InputFile
    size: int
    start: int = 0
    end: int | None = None

    def place(self, line: int) -> str:
        """`file:line`, for a line that is counted from the span's first."""
        if self.start and self.file.format != "parquet":
            with storage.open_file(self.file.uri) as raw:
                while block := raw.read(min(1 << 24, self.start - raw.tell())):
                    line += block.count(b"\n")
        return f"{self.file.name}:{line}"


class SpanReader:
    """Iterates over the records that begin in a span. Lines count from the span's first."""

    def __init__(
        self, span: Span, reading: ReadOptions, interpret: Callable[[Any], Any] | None = None
    ) -> None:
        """Each record's value is passed through `interpret`, which may raise Unreadable."""
        self._span, self._file, self._reading, self._interpret = span, span.file, reading, interpret
        self.filtered = 0
        """The records for which the transform returned nothing."""
        self.lines = 0
        """After reading a byte range, its number of lines, by which the next range's are offset."""

    def __iter__(self) -> Records:
        """Yield records that are not blank, and bad records only if they are to be skipped."""
        if not self._file.size:
            return
        remedy = ". To skip and count bad records, set data.on_bad_record=skip" * self._reading.may_skip
        any_good = False
        try:
            with opened(self._file) as raw:
                for record in self._records(raw):
                    if not isinstance(record, BadRecord):
                        any_good = True
                        yield record
                    elif self._reading.skip_bad_records:
                        yield record._replace(cause=self._with_advice(record, any_good))
                    else:
                        raise BadFile(record.line, self._with_advice(record, any_good) + remedy)
        except BadFile as error:
            line, cause = error.args  # A binary file has no lines to name.
            place = self._file.name if self._binary_cause else self._span.place(line)
            raise UserError(f"{place}: {self._binary_cause or cause}.") from None

    def _with_advice(self, record: BadRecord, any_good: bool) -> str:
        line, cause = record
        if isinstance(record, formats.NotText):
            return self._binary_cause or cause
        if isinstance(record, formats.NotJson) and file_types.is_numbered_part(self._file.name):
            return f"{cause}. If this is a part that was cut by size, join the parts with `cat`"
        # Until a row has been understood, a table's first line may be a title or data.
        early = not any_good or (isinstance(record, formats.WrongFieldCount) and line <= _TITLE_LINES)
        doubtful = early and isinstance(record, formats.WrongFieldCount | formats.LacksField)
        has_header = self._file.format in file_types.DELIMITED and not self._reading.header
        return f"{cause}. {delimited.HEADER_ADVICE}" if has_header and doubtful else cause

    @functools.cached_property
    def _binary_cause(self) -> str | None:
        is_columnar = self._file.format in file_types.COLUMNAR
        return None if is_columnar else file_types.binary_cause(first_bytes(self._file))

    def _records(self, raw: IO[bytes]) -> Records:
        whole, transform = self._reading.whole, self._reading.transform
        column = None if whole else self._reading.column
        for record in itertools.filterfalse(_is_blank, self._parse(raw, None if transform else column)):
            if transform and not isinstance(record, BadRecord):
                yield from self._transformed(record, transform, column)
            elif self._reading.with_records and not isinstance(record, BadRecord):
                yield from self._with_record(record.line, record[1])
            else:
                yield self._interpreted(record) if whole or self._interpret else record

    def _with_record(self, line: int, value: Any) -> Records:
        found = formats.checked(formats.field(line, value, self._reading.column))
        if not _is_blank(found):
            yield found if isinstance(found, BadRecord) else Fields(line, (found[1], value))

    def _transformed(self, source: Document | Fields, transform: Transform, column: str | None) -> Records:
        try:
            made = transform({"text": source.text} if isinstance(source, Document) else source.value)
        except Unreadable as error:
            yield error.at(source.line)
            return
        self.filtered += not made
        for one in made:
            record = formats.checked(formats.field(source.line, one, column))
            if sum(map(len, texts_in(record[1]))) > formats.MAX_RECORD_CHARS:
                record = BadRecord(source.line, formats.TOO_LONG)
            if self._interpret or self._reading.whole:
                record = record if _is_blank(record) else self._interpreted(record)
            if isinstance(record, BadRecord):  # The cause may not be in the file.
                yield record._replace(cause=f"after the transform {transform.name}, {record.cause}")
            elif not _is_blank(record):
                yield Fields(source.line, (record[1], one)) if self._reading.with_records else record

    def _interpreted(self, record: Record) -> Record:
        if isinstance(record, BadRecord):
            return record
        line, value = record
        if self._file.format in file_types.COLUMNAR and self._reading.whole:
            value = columnar.unpadded(value)
        try:
            return Fields(line, self._interpret(value) if self._interpret else value)
        except Unreadable as error:
            return error.at(line)
        except RecursionError:
            return BadRecord(line, "this record is nested too deeply")

    def _parse(self, raw: IO[bytes], column: str | None) -> Records:
        span, reading, format = self._span, self._reading, self._file.format
        whole_rows = bool(column and reading.with_records)
        column = None if whole_rows and format not in file_types.DELIMITED else column
        if format in file_types.COLUMNAR:
            return columnar.rows(raw, format, column, span.start, span.end)
        if span.file.binary:
            return iter([] if span.start else [formats.NotText(1, formats.NOT_TEXT)])
        if format == "wet":
            return wet.pages(raw, column)
        if span.end is not None:
            raw = io.BytesIO(self._whole_records(raw, span.start, span.end))
        # Bytes that do not decode are kept, so that the parser can name their line.
        text = io.TextIOWrapper(raw, "utf-8" if span.start else "utf-8-sig", errors="surrogateescape")
        if format in ("jsonl", "json"):
            return (formats.json_lines if format == "jsonl" else formats.json_values)(text, column)
        if format in file_types.DELIMITED:
            usual = "," if format == "csv" else "\t"
            return delimited.table_rows(
                text, column, usual, reading.quotes, reading.header, reading.fields, whole_rows
            )
        if format == "conllu":
            return sentences.conllu_sentences(
                text, whole=bool(reading.perturbation and not reading.transform)
            )
        if reading.by_line(span.file):
            return formats.text_lines(text)
        return (formats.text_files if reading.documents == "file" else formats.text_paragraphs)(text)

    def _whole_records(self, raw: IO[bytes], start: int, end: int) -> bytes:
        first = self._next_record(raw, start, give_up=end) if start else 0
        last = end if first >= end else self._next_record(raw, end, give_up=end + _SEARCH_BYTES)
        raw.seek(start)
        content = raw.read(last - start)
        self.lines = content.count(b"\n", 0, end - start)
        # The end of the previous span's last record becomes blank lines, which keep the count right.
        return b"\n" * content.count(b"\n", 0, first - start) + memoryview(content)[first - start :]

    def _next_record(self, raw: Any, offset: int, give_up: int) -> int:
        """The first start of a line from `offset` on; for paragraphs, of a blank line."""
        raw.seek(offset - 1)
        lines = io.BufferedReader(raw)  # An fsspec file's own `readline` takes no limit.
        try:
            position = offset - 1 + len(lines.readline(give_up - offset + 1))
            format = self._file.format
            if format == "conllu" or (format == "text" and self._reading.documents == "paragraph"):
                while position < give_up and (line := lines.readline(_SEARCH_BYTES)).strip():
                    position += len(line)
            return position
        finally:
            lines.detach()


def first_bytes(file: InputFile) -> bytes:
    """The first bytes of a file's decompressed content, or none if it cannot be read."""
    with suppress(OSError, ValueError), file_types.open_for_head(file.uri) as raw:
        return (decompressed(raw) if file.compression else raw).read(file_types.HEAD_BYTES)
    return b""


@contextmanager
def opened(file: InputFile) -> Iterator[IO[bytes]]:
    try:
        with storage.open_file(file.uri) as raw:
            yield decompressed(raw) if file.compression else raw
    # Arrow raises all of these for damaged files.
    except (OSError, ValueError, NotImplementedError, MemoryError) as error:
        cause = brief(error).rstrip(".")
        if file.compression and type(error) is OSError and not error.errno:  # From the decompressor.
            cause += f". {formats.COPY_AGAIN}"
        if file.format in file_types.COLUMNAR:
            cause = file_types.foreign_cause(first_bytes(file)) or cause
        raise UserError(f"Cannot read {file.name}: {cause}.") from None


def _is_blank(record: Record) -> bool:
    return isinstance(record, Document) and (not record.text or record.text.isspace())
