"""The one reader: part of a file in, documents or whole records with their line numbers out."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from rayapp import storage
from rayapp.data import formats
from rayapp.data.chat.shapes import Shaping
from rayapp.data.conllu import read_sentence
from rayapp.data.files import InputFile
from rayapp.data.formats import BadFile, BadRecord, Document, Fields, Record, Records, Unreadable
from rayapp.errors import UserError, brief

_TEXT_PARSERS = {"file": formats.text_files, "paragraph": formats.text_paragraphs}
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
        if self.file.format != "parquet":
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
        if not self._span.file.size:
            return
        interpreted = self._interpret or self._reading.whole
        try:
            with _opened(self._span.file) as raw:
                for record in self._parse(raw):
                    if isinstance(record, Document) and (not record.text or record.text.isspace()):
                        continue
                    if interpreted and not isinstance(record, BadRecord):
                        record = self._interpreted(*record)
                    if not isinstance(record, BadRecord) or self._reading.skip_bad_records:
                        yield record
                    else:
                        raise BadFile(record.line, record.cause + self._remedy)
        except BadFile as fault:
            raise UserError(f"{self._span.place(fault.line)}: {fault.cause}.") from None

    def _interpreted(self, line: int, value: Any) -> Record:
        try:
            return Fields(line, self._interpret(value) if self._interpret else value)
        except Unreadable as fault:
            return BadRecord(line, str(fault))
        except RecursionError:
            return BadRecord(line, "this record is nested too deeply")

    def _parse(self, raw: IO[bytes]) -> Records:
        span, column = self._span, None if self._reading.whole else self._reading.column
        if span.file.format == "parquet":
            return _parquet_rows(raw, span, column)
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
                return formats.table_rows(text, column, delimiter, self._reading.quotes, self._reading.fields)
            case "conllu":
                blocks = formats.text_paragraphs(text)
                return (
                    read_sentence(one, bool(self._reading.perturbation))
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
    with _opened(file) as raw:
        metadata = _parquet_file(raw, file).metadata
        return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


@contextmanager
def _opened(file: InputFile) -> Iterator[IO[bytes]]:
    try:
        with storage.open_file(file.uri) as raw:
            if file.compression:
                import pyarrow

                yield pyarrow.CompressedInputStream(raw, file.compression)
            else:
                yield raw
    except (OSError, ValueError) as error:  # Arrow raises both for damaged files.
        raise UserError(f"Cannot read {file.name}: {brief(error).rstrip('.')}.") from None


def _parquet_file(raw: IO[bytes], file: InputFile) -> Any:
    import pyarrow.parquet

    # Parquet is read from its end, which a compressed stream cannot seek to.
    source = io.BytesIO(raw.read()) if file.compression else raw
    return pyarrow.parquet.ParquetFile(source, buffer_size=1 << 22, pre_buffer=False)


def _parquet_rows(raw: IO[bytes], span: Span, column: str | None) -> Records:
    """A row's number in the whole file stands for its line."""
    file = _parquet_file(raw, span.file)
    names = file.schema_arrow.names
    if column is not None:
        if (index := formats.find_column(names, column)) is None:
            raise BadFile(1, formats.no_column(names, column))
        names = [names[index]]
    row = sum(file.metadata.row_group(group).num_rows for group in range(span.start))
    groups = range(span.start, file.num_row_groups if span.end is None else span.end)
    for batch in file.iter_batches(256, row_groups=groups, columns=names, use_threads=False):
        for value in (batch if column is None else batch.column(0)).to_pylist():
            row += 1
            if sum(map(len, texts_in(value))) > formats.MAX_RECORD_CHARS:
                yield BadRecord(row, formats.TOO_LONG)
            else:
                yield Fields(row, _unpadded(value)) if column is None else formats.cell(row, value, column)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for one in value.values() if isinstance(value, dict) else value:
            yield from texts_in(one)


def _unpadded(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _unpadded(one) for key, one in value.items() if one is not None}
    return [_unpadded(one) for one in value] if isinstance(value, list) else value
