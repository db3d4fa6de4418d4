"""A table's file as columns of text, in which an empty cell is null."""

import dataclasses
import datetime
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.data.read import columnar, delimited
from rayapp.data.read.field_paths import first_steps, value_at
from rayapp.data.read.file_types import COLUMNAR
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.formats import Fields
from rayapp.data.read.records import Reading, Span, SpanReader, opened
from rayapp.errors import UserError
from rayapp.recipe.section import suggestion
from rayapp.tabular.config.parts import unsupported

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "arrow")
MAX_TABLE_BYTES = 16 << 30
MISSING = (
    *("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>"),
    *("NaN", "nan", "-NaN", "-nan", "null", "NULL"),
)
HEADER_ADVICE = "The first line must name the columns, with no title above it, or else --header must."
CACHE_MARK = b"rayapp"

_ADVICE = {
    f"{delimited.HEADER_ADVICE}.": HEADER_ADVICE,
    ", or leave it out with 'exclude'": "",
    "set the source's 'format' to json": "give --data_format json",
    "the source's 'header'": "--header",
}
_ROWS_AT_ONCE = 20_000
_TEXT = pa.large_string()


@dataclass(frozen=True)
class Sheet:
    name: str
    cells: dict[str, pa.Array]
    lines: np.ndarray
    """On which each row begins. Where a file has no lines, its number."""
    header: Sequence[str] = ()
    """Every column's name, also of those that were not kept."""
    dates: frozenset[str] = frozenset()
    """Columns that the file stores as dates."""
    has_nulls: bool = False
    """Whether its format has nulls of its own, so that a cell such as NA was written as text."""

    def __len__(self) -> int:
        return len(self.lines)

    def has(self, column: str) -> bool:
        return self.find(column) is not None

    def find(self, column: str) -> str | None:
        """As the file spells it. Configs that Ludwig has written have _ for a name's punctuation."""
        if column in self.cells:
            return column
        alike = [name for name in self.cells if _plain(name) == _plain(column)]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str, missing: Sequence[str] | None = None) -> pa.Array:
        """With nulls for the cells that are among `missing`, by default the usual spellings."""
        if (spelling := self.find(name)) is not None:
            cells, words = self.cells[spelling], pa.array(MISSING if missing is None else missing, _TEXT)
            return pc.if_else(pc.is_in(cells, words), None, cells)
        found = ", ".join(repr(one[:40]) for one in self.header[:12]) + ", …" * (len(self.header) > 12)
        hint = suggestion(name, self.header) or f" {HEADER_ADVICE}"
        raise UserError(f"{self.name} has no column {name!r} (found: {found}).{hint}")

    def fault(self, row: int, column: str, cause: str) -> UserError:
        return UserError(f"{self.name}:{self.lines[row]}: in the column {column!r}, {cause}.")


def locate(path: str, format: str = "auto") -> list[InputFile]:
    """One file, or the parts of a folder."""
    format = "arrow" if format == "feather" else format
    if format not in ("auto", *FORMATS):
        raise unsupported("--data_format", format, ("auto", *FORMATS))
    files = find_files([path])
    files = files if format == "auto" else [dataclasses.replace(file, format=format) for file in files]
    for file in files:
        if file.format not in FORMATS:
            raise UserError(
                f"{file.name}: this format is not supported. Save it as one of {', '.join(FORMATS)}, "
                "or name its format with --data_format."
            )
    if sum(file.size for file in files) > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GiB for a table.")
    return files


def read_sheet(
    path: str, format: str = "auto", columns: Collection[str] | None = None, names: Sequence[str] = ()
) -> Sheet:
    """Only those `columns` are kept, if any are named. `names` are the header of CSV and TSV files that have none."""
    wanted = columns and set(map(_plain, columns))
    header: dict[str, None] = {}
    parts, lines, dates = [], [], set()
    for file in (files := locate(path, format)):
        blocks = _stored_blocks(file) if file.format in COLUMNAR else _text_blocks(file, tuple(names))
        for numbers, table in blocks:
            if file.format in ("csv", "tsv") and header and not header.keys() & table.keys():
                raise UserError(f"{file.name} has none of the columns of {files[0].name}. {HEADER_ADVICE}")
            header |= dict.fromkeys(table)
            table |= _nested_columns(table, columns or ())
            kept = [name for name in table if not wanted or _plain(name) in wanted]
            dates |= {name for name in kept if _holds_dates(getattr(table[name], "type", _TEXT))}
            try:
                parts.append({name: _as_text(table[name]) for name in kept})
            except UnicodeEncodeError as error:
                line = next(
                    (
                        line
                        for name in kept
                        for line, cell in zip(numbers, table[name], strict=True)
                        if cell == error.object
                    ),
                    numbers[0],
                )
                raise UserError(
                    f"{file.name}:{line}: this is not UTF-8 text. Save the file as UTF-8."
                ) from None
            lines.append(np.asarray(numbers, np.int64))
    if not sum(map(len, lines)):
        raise UserError(f"{path} has no rows. {HEADER_ADVICE}")
    cells = {
        name: pa.concat_arrays(
            [part.get(name, pa.nulls(len(rows), _TEXT)) for part, rows in zip(parts, lines, strict=True)]
        )
        for name in dict.fromkeys([*header, *(columns or ())])
        if any(name in part for part in parts)
    }
    has_nulls = not any(file.format in ("csv", "tsv") for file in files)
    return Sheet(path, cells, np.concatenate(lines), list(header), frozenset(dates), has_nulls)


def sheet_of(name: str, columns: dict[str, Sequence[Any]], rows: int) -> Sheet:
    """Of values that are in memory."""
    return Sheet(
        name, {key: _as_text(one) for key, one in columns.items()}, np.arange(rows) + 1, list(columns)
    )


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", unicodedata.normalize("NFC", name).strip().casefold())


def _holds_dates(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _nested_columns(table: dict[str, Any], wanted: Collection[str]) -> dict[str, list[Any]]:
    """Those of the wanted names that are dotted paths to values within the table's cells."""
    found, plain = {}, set(map(_plain, table))
    for path in (name for name in wanted if "." in name and _plain(name) not in plain):
        for name, rest in first_steps(table, path):
            cells = table[name].to_pylist() if isinstance(table[name], pa.Array) else table[name]
            values = [value_at(cell, rest or "") for cell in cells]
            if any(value is not None for value in values):
                found[path] = values
                break
    return found


def _stored_blocks(file: InputFile) -> Iterator[tuple[Any, dict[str, Any]]]:
    def choose(schema: pa.Schema) -> list[str]:
        if CACHE_MARK in (schema.metadata or {}):
            raise UserError(
                f"{file.name} holds encoded rows. Name the table that it was made of, and it is used as its cache."
            )
        # pandas stores an unnamed index so.
        return [name for name in schema.names if not name.startswith("__index_level_")]

    with _with_advice_for_flags(), opened(file) as raw:
        for first, batch in columnar.batches(raw, file.format, choose, _ROWS_AT_ONCE):
            yield range(first, first + len(batch)), dict(zip(batch.schema.names, batch.columns, strict=True))


def _text_blocks(file: InputFile, header: tuple[str, ...]) -> Iterator[tuple[Any, dict[str, Any]]]:
    records = _records(file, header)
    while block := list(itertools.islice(records, _ROWS_AT_ONCE)):
        lines, rows = zip(*block, strict=True)
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        yield lines, {name: [row.get(name) for row in rows] for name in names}


def _records(file: InputFile, header: tuple[str, ...]) -> Iterator[Fields]:
    reader = iter(SpanReader(Span(file, file.size), Reading(fields=True, may_skip=False, header=header)))
    with _with_advice_for_flags():
        first = list(itertools.islice(reader, 2))
        whole = _by_columns(first[0][1]) if len(first) == 1 and file.format == "json" else None
        for line, row in enumerate(whole, 1) if whole else itertools.chain(first, reader):
            if not isinstance(row, dict):
                raise UserError(f"{file.name}:{line}: a row should be an object, not {row!r:.60}.")
            yield Fields(line, row)


@contextmanager
def _with_advice_for_flags() -> Iterator[None]:
    """The reader's remedies name keys of a recipe."""
    try:
        yield
    except UserError as error:
        message = str(error).partition(" If this file never quotes")[0]
        for advice, ours in _ADVICE.items():
            message = message.replace(advice, ours)
        raise UserError(message) from None


def _by_columns(content: Any) -> list[dict[str, Any]] | None:
    """The rows of JSON that is written column by column, as pandas does by default."""
    kinds = set(map(type, content.values())) if isinstance(content, dict) else set()
    if kinds == {list} and len(set(map(len, content.values()))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    if kinds == {dict}:
        keys = dict.fromkeys(itertools.chain.from_iterable(content.values()))
        return [{name: cells.get(key) for name, cells in content.items()} for key in keys]
    return None


def _as_text(values: Any) -> pa.Array:
    if isinstance(values, pa.Array) and _casts_to_text(values.type):
        texts = values.cast(_TEXT)
    else:
        listed: Iterable[Any] = values.to_pylist() if isinstance(values, pa.Array) else values
        texts = pa.array([one if type(one) is str else text_of(one) for one in listed], _TEXT)
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _casts_to_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), _TEXT) or pa.types.is_integer(kind)


def text_of(value: Any) -> str | None:
    """As a CSV file would have it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list | tuple | np.ndarray):
        return " ".join(map(str, value))
    return value.isoformat() if isinstance(value, datetime.date) else str(value)
