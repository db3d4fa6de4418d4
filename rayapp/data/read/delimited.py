"""CSV and TSV: a stream of text in, rows with their line numbers out."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from rayapp.data.read import formats
from rayapp.data.read.formats import BadFile, BadRecord, Document, Records, WrongFieldCount

HEADER_KEY = "the source's 'header'"
QUOTES_ADVICE = "If this file never quotes its fields, set the source's 'quotes' to false"
HEADER_ADVICE = (
    "The first line must be the header: remove any title above it or, if the file has no header, "
    f"name its columns with {HEADER_KEY}"
)
_DELIMITERS = (",", ";", "\t", "|")
# Excel's way of naming the delimiter. Saving the file again may pad the line.
_SEPARATOR_LINE = re.compile(r'"?sep=(\\t|[^\w"\n])"?[,;\t ]*\n?', re.IGNORECASE)
_SAMPLED_LINES = 200
_MOST_TITLE_LINES = 10

Dialect = dict[str, Any]


def table_rows(
    stream: IO[str],
    column: str | None,
    usual_delimiter: str,
    quotes: bool,
    header: Sequence[str] = (),
    keep_quoted_empty: bool = False,
    whole_rows: bool = False,
) -> Records:
    """Yield a record for each row. `header` names the columns of a file that has no header line.

    With `whole_rows`, the rows are those that `column` would give, each with all its cells.
    pandas writes a missing cell as "" if it is alone in its row, which is otherwise an empty one.
    """
    csv.field_size_limit(formats.MAX_RECORD_CHARS)
    lines = _good_lines(stream)
    filled = (line for line in lines if line.text.strip(",;\t \n"))
    first, delimiters = next(filled, None), [usual_delimiter, *_DELIMITERS]
    if first and (named := _SEPARATOR_LINE.fullmatch(first.text)):
        first, delimiters = next(filled, None), [named[1].replace("\\t", "\t")]
    if first is None:
        return
    if formats.binary_at(first.text) >= 0:
        raise BadFile(first.line, formats.NOT_TEXT)
    texts: Iterator[str] = (line.text for line in lines)
    start = number = first.line + (not header)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    try:
        if header:
            ahead = [first.text, *itertools.islice(texts, _SAMPLED_LINES)]
            dialect, names = _dialect_of_rows(ahead, len(header), delimiters, quoting), list(header)
            title = _title_lines(ahead, names, dialect)
            start = number = start + title
            texts = itertools.chain(ahead[title:], texts)
            if column and not formats.columns_for(names, column):
                raise BadFile(first.line, formats.no_column(names, column))
        else:
            dialect, names = _read_header(first, column, delimiters)
        index = formats.find_column(names, column) if column else None
        names = [name.strip() for name in names]
        reader = csv.reader(texts, strict=True, quoting=quoting, **dialect)
        # Files joined with `cat` repeat the header. With other options, stored shards and caches keep that row.
        may_repeat = len(names) > 1 and bool(header or (column is None and not keep_quoted_empty))
        for row in reader:
            if (may_repeat or (header and number == start)) and _is_header(row, names):
                pass  # The first part of a table may have the header that the other parts lack.
            elif header and number == start and _is_header(_in_order(row), _in_order(names)):
                cause = f"this line names the columns in another order than {HEADER_KEY}"
                raise BadFile(number, f"{cause}. Correct that, or remove it")
            elif len(row) >= len(names) and not any(cell.strip() for cell in row[len(names) :]):
                if index is not None and not whole_rows:
                    yield formats.checked(Document(number, row[index]))
                elif any(cell.strip() for cell in row) or (keep_quoted_empty and row == [""]):
                    cells = dict(zip(names, row, strict=False))
                    yield formats.checked(formats.field(number, cells, None if whole_rows else column))
            elif any(cell.strip() for cell in row):
                has = f"{HEADER_KEY} names" if header else "the header has"
                cause = f"this row has {len(row)} fields and {has} {len(names)}"
                yield WrongFieldCount(number, f"{cause}. Quote text that holds {dialect['delimiter']!r}")
            number = start + reader.line_num
    except csv.Error as error:
        stray = f"a quotation mark is out of place. {QUOTES_ADVICE}"
        raise BadFile(number, formats.TOO_LONG if "field limit" in str(error) else stray) from None


def _is_header(row: list[str], names: list[str]) -> bool:
    cells = (cell.lstrip("\ufeff").strip().casefold() for cell in row)
    return all(cell == name.casefold() for cell, name in itertools.zip_longest(cells, names, fillvalue=""))


def _in_order(names: list[str]) -> list[str]:
    return sorted(name.strip().casefold() for name in names)


def _title_lines(lines: list[str], names: list[str], dialect: Dialect) -> int:
    """Count the lines above the header line, if none of them fills more than one cell."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES] if len(names) > 1 else ()):
        if _is_header(row := next(csv.reader([line], **dialect), []), names):
            return number
        if sum(bool(cell.strip()) for cell in row) > 1:
            break
    return 0


def _good_lines(stream: IO[str]) -> Iterator[Document]:
    for record in formats.numbered_lines(stream):
        if isinstance(record, BadRecord):
            raise BadFile(*record)
        yield record


def _read_header(first: Document, column: str | None, delimiters: list[str]) -> tuple[Dialect, list[str]]:
    """Find the delimiter under which the header names the column, since spreadsheets differ by country."""
    line, text = first
    for delimiter in delimiters if column else [max(delimiters, key=text.count)]:
        dialect: Dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in text}
        names = next(csv.reader([text], **dialect))
        while names and not names[-1].strip():
            names.pop()
        read = formats.columns_for(names, column) if column else names
        counts = Counter(names)
        if twice := next((name for name in read if name and counts[name] > 1), None):
            raise BadFile(line, f"the header names {twice!r:.60} twice. {HEADER_ADVICE}")
        if read or not column:
            return dialect, names
    names = next(csv.reader([text], delimiter=delimiters[0]))
    raise BadFile(line, f"{formats.no_column(names, column or '')}. {HEADER_ADVICE}")


def _dialect_of_rows(lines: list[str], columns: int, delimiters: Sequence[str], quoting: Any) -> Dialect:
    """Find the delimiter under which the most rows have a cell for each column."""

    def fitting(dialect: Dialect) -> list[list[str]]:
        rows = []
        with suppress(csv.Error):
            for row in csv.reader(lines, strict=True, quoting=quoting, **dialect):
                if len(row) >= columns and not any(map(str.strip, row[columns:])):
                    rows.append(row)
        return rows

    dialects: list[Dialect] = [
        {"delimiter": delimiter, "skipinitialspace": skips}
        for delimiter in (delimiters if columns > 1 else delimiters[:1])
        for skips in (False, True)
    ]
    best = max(dialects, key=lambda dialect: len(fitting(dialect)))
    cells = [cell for row in fitting(best) for cell in row[1:columns]]
    return best | {"skipinitialspace": True} if cells and all(one.startswith(" ") for one in cells) else best
