"""Converts between cells of text and numbers, vectors and labels, as people write them."""

import datetime
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.errors import UserError

TRUE_WORDS = frozenset({"yes", "y", "true", "t", "1", "1.0"})
FALSE_WORDS = frozenset({"no", "n", "false", "f", "0", "0.0", "-1", "-1.0"})
BINARY_WORDS = TRUE_WORDS | FALSE_WORDS

CellError = Callable[[int, str], UserError]
"""Makes the error for a bad cell, from its row and the cause."""

_PLACEHOLDERS = pa.array(["?", "None", "-", "NaT"], pa.large_string())
_LARGEST = float(np.finfo(np.float32).max)
_NUMBER = r"^[-+]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"
_SPACES = "[ \u00a0\u202f']"
_MARKS = {".": f"(,|{_SPACES})", ",": rf"(\.|{_SPACES})"}
"""For each decimal mark, what may group thousands."""


class AmbiguousNumber(UserError):
    """A number whose comma or point may mark either decimals or thousands."""


def text_of(value: Any) -> str | None:
    """A value as a CSV file would spell it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list | tuple | np.ndarray):
        return " ".join(map(str, value))
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def label_for(value: Any, labels: list[str]) -> str | None:
    """The label that a config's value means. YAML turns an unquoted yes or no into a boolean."""
    words = (TRUE_WORDS if value else FALSE_WORDS) if isinstance(value, bool) else ()
    return next((label for label in labels if label.lower() in words), text_of(value))


def without_placeholders(cells: pa.Array) -> pa.Array:
    """Replace placeholders such as ? with nulls. This is for numbers and dates only."""
    return pc.if_else(pc.is_in(cells, _PLACEHOLDERS), None, cells)


def parse_numbers(cells: pa.Array, cell_error: CellError) -> pa.Array:
    """The whole column decides whether a comma is a decimal mark or groups thousands."""
    cells = without_placeholders(cells)
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        numbers = _parse_with_separators(pc.replace_substring(cells, "\u2212", "-"), cell_error)
    if (row := first_false(pc.less_equal(pc.abs(numbers), _LARGEST))) is not None:
        raise cell_error(row, f"{cells[row].as_py()!r:.60} is not a finite number within float32's range")
    return numbers


def _parse_with_separators(cells: pa.Array, cell_error: CellError) -> pa.Array:
    readings, bad_rows = [], []
    for point, group in _MARKS.items():
        fits = pc.match_substring_regex(cells, _NUMBER.format(point=re.escape(point), group=group))
        if (row := first_false(fits)) is None:
            plain = pc.replace_substring(pc.replace_substring_regex(cells, rf"^\+|{group}", ""), point, ".")
            readings.append(plain.cast(pa.float64()))
        else:
            bad_rows.append(row)
    if not readings:
        row = max(bad_rows)
        raise cell_error(row, f"{cells[row].as_py()!r:.60} is not a number like the others")
    if (row := first_false(pc.equal(readings[0], readings[-1]))) is not None:
        one, other = (reading[row].as_py() for reading in readings)
        remedy = "Save the numbers with a decimal point, and without a mark between thousands"
        cause = f"{cells[row].as_py()!r} may mean {one:g} or {other:g}. {remedy}"
        raise AmbiguousNumber(cell_error(row, cause))
    return readings[0]


def parse_vectors(cells: pa.Array, cell_error: CellError, size: int | None) -> pa.Array:
    """Parse vectors of `size` numbers each. By default the first vector sets the size."""
    words = pc.utf8_split_whitespace(cells)
    lengths = pc.list_value_length(words)
    size = size or (lengths.drop_null()[0].as_py() if lengths.null_count < len(lengths) else 0)
    if (row := first_false(pc.equal(lengths, size))) is not None:
        raise cell_error(row, f"a vector should hold {size} numbers between spaces, not {lengths[row]}")
    rows = pc.list_parent_indices(words)
    numbers = parse_numbers(words.flatten(), lambda index, cause: cell_error(rows[index].as_py(), cause))
    if (index := first_false(numbers.is_valid())) is not None:
        raise cell_error(rows[index].as_py(), "a vector lacks one of its numbers")
    offsets = np.concatenate([[0], np.cumsum(lengths.fill_null(0))])
    return pa.LargeListArray.from_arrays(offsets, numbers, mask=cells.is_null())


def first_false(flags: pa.Array) -> int | None:
    """The index of the first false flag, if any. Nulls are skipped."""
    row = pc.index(flags, False).as_py()
    return None if row < 0 else row
