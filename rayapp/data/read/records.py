"""The one reader: part of a file in, documents or whole records with their line numbers out."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from rayapp import storage
from rayapp.data.chat.shapes import Shaping
from rayapp.data.read import columnar, delimited, file_types, formats, wet
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.compression import decompressed
from rayapp.data.read.conllu import read_sentence
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import BadFile, BadRecord, Document, Fields, Record, Records, Unreadable
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError, brief

_TEXT_PARSERS = {"file": formats.text_files, "paragraph": formats.text_paragraphs}
_TITLE_LINES = 10
# Enough bytes to hold more than the longest record, in any script.
_SEARCH_BYTES = 4 * (formats.MAX_RECORD_CHARS + 1)


@dataclass(frozen=True)
class Reading:
    column: str = "text"
    documents: str = "file"
    skip_bad_records: bool = False
    quotes: bool = True
    shaping: Shaping | None = None
    """Given, records are examples, and are read whole."""
    perturbation: str | None = None
    """Given, records are sentences."""
    fields: bool = False
    """Whether records are read whole in any case."""
    may_skip: bool = True
    """Whether the user has the choice of skipping bad records."""
    header: tuple[str, ...] = ()
    """The columns of tables that do not name them."""
    transform: Transform | None = None

    @property
    def whole(self) -> bool:
        return bool(self.shaping or self.perturbation or self.fields)

    def by_line(self, file: InputFile) -> bool:
        """Whether each line of text is a document."""
        sentences = self.perturbation and self.documents == "file"
        return file.format == "ids" or (file.format == "text" and bool(sentences or self.documents == "line"))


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
        self,
        span: Span,
        reading: Reading,
        interpret: Callable[[Any], Any] | None = None,
    ) -> None:
        """Each record is passed through `interpret`, which may find it Unreadable."""
        self._span, self._reading, self._interpret = span, reading, interpret
        self._remedy = ". To skip and count bad records, set data.on_bad_record=skip" * reading.may_skip
        self.lines = 0
        """After reading a byte range, its number of lines, by which the next range's are offset."""

    def __iter__(self) -> Records:
        """Documents that hold text, and bad records only if they are to be skipped."""
        file = self._span.file
        if not file.size:
            return
        # Until a row has been understood, a table's first line may be a title or data.
        doubt = has_header = file.format in ("csv", "tsv") and not self._reading.header
        try:
            with opened(file) as raw:
                for record in self._records(raw):
                    if not isinstance(record, BadRecord):
                        doubt = False
                        yield record
                        continue
                    early = has_header and record.line <= _TITLE_LINES
                    misfit, unknown = record.cause.startswith("this row has"), "(found: " in record.cause
                    cause = self._explained(
                        record.cause, (doubt and unknown) or ((doubt or early) and misfit)
                    )
                    if not self._reading.skip_bad_records:
                        raise BadFile(record.line, cause + self._remedy)
                    yield BadRecord(record.line, cause)
        except BadFile as fault:
            if self._binary_cause:  # It has no lines.
                raise UserError(f"{file.name}: {self._binary_cause}.") from None
            raise UserError(f"{self._span.place(fault.line)}: {fault.cause}.") from None

    def _explained(self, cause: str, doubts_header: bool) -> str:
        if cause == formats.NOT_TEXT:
            return self._binary_cause or cause
        if cause.startswith("not valid JSON") and file_types.is_numbered_part(self._span.file.name):
            return f"{cause}. If this is a part that was cut by size, join the parts with `cat`"
        return f"{cause}. {delimited.HEADER_ADVICE}" if doubts_header else cause

    def _records(self, raw: IO[bytes]) -> Records:
        reading = self._reading
        column = None if reading.whole else reading.column
        padded = reading.whole and self._span.file.format in file_types.COLUMNAR
        for read in self._parse(raw, None if reading.transform else column):
            if _is_blank(read):
                continue
            for record in self._transformed(read, column) if reading.transform else [read]:
                if isinstance(record, BadRecord):
                    yield record
                elif self._interpret or reading.whole:
                    line, value = record
                    record = self._interpreted(line, columnar.unpadded(value) if padded else value)
                    yield self._blamed(record) if reading.transform else record
                else:
                    yield record

    def _transformed(self, record: Record, column: str | None) -> Records:
        """Plain text is handed to the function as a record too."""
        assert self._reading.transform
        if isinstance(record, BadRecord):
            yield record
            return
        line, value = record
        try:
            made = self._reading.transform({"text": value} if isinstance(record, Document) else value)
        except Unreadable as fault:
            yield BadRecord(line, str(fault))
            return
        for one in made:
            record = formats.checked(formats.field(line, one, column))
            if sum(map(len, texts_in(record[1]))) > formats.MAX_RECORD_CHARS:
                record = BadRecord(line, formats.TOO_LONG)
            if not _is_blank(record):
                yield self._blamed(record)

    def _blamed(self, record: Record) -> Record:
        """Its fault may not be in the file."""
        if not (isinstance(record, BadRecord) and self._reading.transform):
            return record
        return BadRecord(record.line, f"after the transform {self._reading.transform.name}, {record.cause}")

    @functools.cached_property
    def _binary_cause(self) -> str | None:
        if self._span.file.format in file_types.COLUMNAR:
            return None
        return file_types.binary_cause(first_bytes(self._span.file))

    def _interpreted(self, line: int, value: Any) -> Record:
        try:
            return Fields(line, self._interpret(value) if self._interpret else value)
        except Unreadable as fault:
            return BadRecord(line, str(fault))
        except RecursionError:
            return BadRecord(line, "this record is nested too deeply")

    def _parse(self, raw: IO[bytes], column: str | None) -> Records:
        span, reading = self._span, self._reading
        if span.file.format in file_types.COLUMNAR:
            return columnar.rows(raw, span.file.format, column, span.start, span.end)
        if span.file.binary:
            return iter([] if span.start else [BadRecord(1, formats.NOT_TEXT)])
        if span.file.format == "wet":
            return wet.pages(raw, column)
        if span.end is not None:
            raw = io.BytesIO(self._whole_records(raw, span.start, span.end))
        # Bytes that do not decode are kept, so that the parser can name their line.
        text = io.TextIOWrapper(raw, "utf-8" if span.start else "utf-8-sig", errors="surrogateescape")
        match span.file.format:
            case "jsonl":
                return formats.json_lines(text, column)
            case "json":
                return formats.json_values(text, column)
            case "csv" | "tsv":
                delimiter = "," if span.file.format == "csv" else "\t"
                return delimited.table_rows(
                    text, column, delimiter, reading.quotes, reading.header, reading.fields
                )
            case "conllu":
                blocks = formats.text_paragraphs(text)
                return (
                    read_sentence(one, bool(reading.perturbation and not reading.transform))
                    if isinstance(one, Document) and one.text
                    else one
                    for one in blocks
                )
            case _ if self._reading.by_line(span.file):
                return formats.text_lines(text)
            case _:
                return _TEXT_PARSERS[self._reading.documents](text)

    def _whole_records(self, raw: IO[bytes], start: int, end: int) -> bytes:
        first = self._next_record(raw, start, give_up=end)
        last = end if first >= end else self._next_record(raw, end, give_up=end + _SEARCH_BYTES)
        raw.seek(start)
        content = raw.read(last - start)
        self.lines = content.count(b"\n", 0, end - start)
        # The end of the previous span's last record becomes blank lines, which keep the count right.
        return b"\n" * content.count(b"\n", 0, first - start) + memoryview(content)[first - start :]

    def _next_record(self, raw: IO[bytes], offset: int, give_up: int) -> int:
        """The first start of a line from `offset` on; for paragraphs, of a blank line."""
        if offset == 0:
            return 0
        raw.seek(offset - 1)
        lines = io.BufferedReader(_Borrowed(raw))
        position = offset - 1 + len(lines.readline(give_up - offset + 1))
        format = self._span.file.format
        if format == "conllu" or (format == "text" and self._reading.documents == "paragraph"):
            while position < give_up and (line := lines.readline(_SEARCH_BYTES)).strip():
                position += len(line)
        return position


class _Borrowed(io.RawIOBase):
    """Gives any fsspec file a bounded `readline`, and leaves it open."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)

    def readable(self) -> bool:
        return True


def row_group_sizes(file: InputFile) -> list[int]:
    with opened(file) as raw:
        metadata = columnar.parquet_file(raw).metadata
        return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


def first_bytes(file: InputFile) -> bytes:
    """Of its content, or none if it cannot be read."""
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
        if cause.startswith("Truncated"):
            cause += ". Copy or download it again or, if it is a part that was cut by size, join the parts with `cat`"
        elif file.format in file_types.COLUMNAR:
            cause = file_types.foreign_cause(first_bytes(file)) or cause
        raise UserError(f"Cannot read {file.name}: {cause}.") from None


def _is_blank(record: Record) -> bool:
    return isinstance(record, Document) and (not record.text or record.text.isspace())
