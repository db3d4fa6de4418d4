"""Reads a table's files into columns of text, in which an empty cell is null."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.data.read import columnar, delimited, formats
from rayapp.data.read.field_paths import first_steps, value_at
from rayapp.data.read.file_types import COLUMNAR
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.reader import ReadOptions, Span, SpanReader, opened
from rayapp.errors import UserError
from rayapp.recipe.section import suggestion
from rayapp.tabular.config.section import unsupported
from rayapp.tabular.data.cells import CellError, text_of

FORMATS = ("csv", "tsv", "json", "jsonl", *COLUMNAR)
MAX_TABLE_BYTES = 16 << 30
MISSING = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan", "null", "NULL")
HEADER_ADVICE = "The first line must name the columns, with no title above it, or else --header must."
CACHE_MARK = b"rayapp"

_ADVICE = {
    f"{delimited.HEADER_ADVICE}.": HEADER_ADVICE,
    f" {delimited.QUOTES_ADVICE}.": "",
    f", {formats.OR_EXCLUDE}": "",
    formats.SET_JSON: "give --data_format json",
    delimited.HEADER_KEY: "--header",
}
_BLOCK_ROWS = 20_000
_TEXT = pa.large_string()


@dataclass(frozen=True)
class Sheet:
    name: str
    cells: dict[str, pa.Array]
    lines: np.ndarray
    """The line on which each row begins, or the row's number in a format without lines."""
    header: Sequence[str] = ()
    """Every column's name, also of those that were not kept."""
    dates: frozenset[str] = frozenset()
    """Columns that the file stores as dates."""
    has_nulls: bool = False
    """Whether its format has nulls of its own, so that a cell such as NA was written as text."""

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, column: str) -> str | None:
        """The file's spelling of a column's name. Configs that Ludwig wrote have _ for punctuation."""
        if column in self.cells:
            return column
        alike = [name for name in self.cells if _normalized(name) == _normalized(column)]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str, missing: Sequence[str] | None = None) -> pa.Array:
        """A column's cells, with nulls for those in `missing`, which defaults to MISSING."""
        if (spelling := self.find(name)) is not None:
            cells, words = self.cells[spelling], pa.array(MISSING if missing is None else missing, _TEXT)
            return pc.if_else(pc.is_in(cells, words), None, cells)
        found = ", ".join(repr(one[:40]) for one in self.header[:12]) + ", …" * (len(self.header) > 12)
        hint = suggestion(name, self.header) or f" {HEADER_ADVICE}"
        raise UserError(f"{self.name} has no column {name!r} (found: {found}).{hint}")

    def cell_error(self, column: str) -> CellError:
        where = f"in the column {column!r}"
        return lambda row, cause: UserError(f"{self.name}:{self.lines[row]}: {where}, {cause}.")


def locate(path: str, format: str = "auto") -> list[InputFile]:
    """The table's files: one, or the parts in a folder."""
    format = "arrow" if format == "feather" else format
    if format not in ("auto", *FORMATS):
        raise unsupported("--data_format", format, ("auto", *FORMATS))
    files = find_files([path])
    files = files if format == "auto" else [replace(file, format=format) for file in files]
    for file in files:
        if file.format not in FORMATS:
            remedy = f"Save it as one of {', '.join(FORMATS)}, or name its format with --data_format."
            raise UserError(f"{file.name}: this format is not supported. {remedy}")
    if sum(file.size for file in files) > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GiB for a table.")
    return files


def read_sheet(
    path: str, format: str = "auto", columns: Collection[str] | None = None, names: Sequence[str] = ()
) -> Sheet:
    """Read the given `columns`, or all. `names` is the header of CSV and TSV files that have none."""
    wanted = columns and set(map(_normalized, columns))
    header: dict[str, None] = {}
    parts, lines, dates = [], [], set()
    for file in (files := locate(path, format)):
        blocks = _columnar_blocks(file) if file.format in COLUMNAR else _text_blocks(file, tuple(names))
        for numbers, table in blocks:
            if file.format in ("csv", "tsv") and header and not header.keys() & table.keys():
                raise UserError(f"{file.name} has none of the columns of {files[0].name}. {HEADER_ADVICE}")
            header |= dict.fromkeys(table)
            table |= _nested_columns(table, columns or ())
            kept = [name for name in table if not wanted or _normalized(name) in wanted]
            dates |= {name for name in kept if _holds_dates(getattr(table[name], "type", _TEXT))}
            parts.append({name: _text_column(table[name], file.name, numbers) for name in kept})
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
    """Make a sheet from values in memory."""
    lines = range(1, rows + 1)
    cells = {key: _text_column(values, name, lines) for key, values in columns.items()}
    return Sheet(name, cells, np.array(lines), list(columns))


def _normalized(name: str) -> str:
    return re.sub(r"\W", "_", unicodedata.normalize("NFC", name).strip().casefold())


def _holds_dates(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _nested_columns(table: dict[str, Any], wanted: Collection[str]) -> dict[str, list[Any]]:
    """The wanted columns whose names are dotted paths into the table's cells."""
    found, normalized = {}, set(map(_normalized, table))
    for path in (name for name in wanted if "." in name and _normalized(name) not in normalized):
        for name, rest in first_steps(table, path):
            values = [value_at(cell, rest or "") for cell in _as_list(table[name])]
            if any(value is not None for value in values):
                found[path] = values
                break
    return found


def _columnar_blocks(file: InputFile) -> Iterator[tuple[Any, dict[str, Any]]]:
    def choose(schema: pa.Schema) -> list[str]:
        if CACHE_MARK in (schema.metadata or {}):
            remedy = "Name the table that it was made of, and it is used as its cache."
            raise UserError(f"{file.name} holds encoded rows. {remedy}")
        # pandas stores an unnamed index under these names.
        return [name for name in schema.names if not name.startswith("__index_level_")]

    with _with_advice_for_flags(), opened(file) as raw:
        for first, batch in columnar.batches(raw, file.format, choose, _BLOCK_ROWS):
            yield range(first, first + len(batch)), dict(zip(batch.schema.names, batch.columns, strict=True))


def _text_blocks(file: InputFile, header: tuple[str, ...]) -> Iterator[tuple[Any, dict[str, Any]]]:
    reader = iter(SpanReader(Span(file, file.size), ReadOptions(fields=True, may_skip=False, header=header)))
    with _with_advice_for_flags():
        first = list(itertools.islice(reader, 2))
        whole = _rows_of_columnar_json(first[0][1]) if len(first) == 1 and file.format == "json" else None
        records: Iterator[Any] = enumerate(whole, 1) if whole else itertools.chain(first, reader)
        while block := list(itertools.islice(records, _BLOCK_ROWS)):
            for line, row in block:
                if not isinstance(row, dict):
                    raise UserError(f"{file.name}:{line}: a row should be an object, not {row!r:.60}.")
            lines, rows = zip(*block, strict=True)
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            yield lines, {name: [row.get(name) for row in rows] for name in names}


@contextmanager
def _with_advice_for_flags() -> Iterator[None]:
    """Reword the shared reader's errors, whose remedies name a recipe's keys, for Ludwig's flags."""
    try:
        yield
    except UserError as error:
        message = str(error)
        for advice, ours in _ADVICE.items():
            message = message.replace(advice, ours)
        raise UserError(message) from None


def _rows_of_columnar_json(content: Any) -> list[dict[str, Any]] | None:
    """The rows of JSON that is written column by column, as pandas does by default."""
    kinds = set(map(type, content.values())) if isinstance(content, dict) else set()
    if kinds == {list} and len(set(map(len, content.values()))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    if kinds == {dict}:
        keys = dict.fromkeys(itertools.chain.from_iterable(content.values()))
        return [{name: cells.get(key) for name, cells in content.items()} for key in keys]
    return None


def _text_column(values: Any, file_name: str, lines: Sequence[int]) -> pa.Array:
    kind = values.type if isinstance(values, pa.Array) else pa.null()
    if kind in (pa.string(), _TEXT) or pa.types.is_integer(kind):
        texts = values.cast(_TEXT)
    else:
        cells = [one if type(one) is str else text_of(one) for one in _as_list(values)]
        try:
            texts = pa.array(cells, _TEXT)
        except UnicodeEncodeError as error:
            line = lines[cells.index(error.object)]
            raise UserError(f"{file_name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _as_list(values: Any) -> Sequence[Any]:
    return values.to_pylist() if isinstance(values, pa.Array) else values
