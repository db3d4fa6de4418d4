"""Numbers, vectors and truth values, as people write them."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.errors import UserError

TRUE_WORDS = frozenset({"yes", "y", "true", "t", "1", "1.0"})
FALSE_WORDS = frozenset({"no", "n", "false", "f", "0", "0.0", "-1", "-1.0"})
BINARY_WORDS = TRUE_WORDS | FALSE_WORDS

Fault = Callable[[int, str], UserError]
"""From a row and a cause."""

_NO_NUMBER = pa.array(["?", "None", "-", "NaT"], pa.large_string())
_LARGEST = float(np.finfo(np.float32).max)
_NUMBER = r"^[-+]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"
_SPACES = "[ \u00a0\u202f']"
_MARKS = {".": f"(,|{_SPACES})", ",": rf"(\.|{_SPACES})"}
"""For each decimal mark, what may group thousands."""


class AmbiguousNumber(UserError):
    """Its comma or point may mark decimals or thousands."""


def without_placeholders(cells: pa.Array) -> pa.Array:
    """Among numbers and dates, these stand for a missing cell too."""
    return pc.if_else(pc.is_in(cells, _NO_NUMBER), None, cells)


def numbers_of(cells: pa.Array, fault: Fault) -> pa.Array:
    """The whole column decides whether a comma is a decimal mark or groups thousands."""
    cells = without_placeholders(cells)
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        numbers = _with_marks(pc.replace_substring(cells, "\u2212", "-"), fault)
    if (row := _first_not(pc.less_equal(pc.abs(numbers), _LARGEST))) is not None:
        raise fault(row, f"{cells[row].as_py()!r:.60} is not a finite number within float32's range")
    return numbers


def _with_marks(cells: pa.Array, fault: Fault) -> pa.Array:
    readings, misfits = [], []
    for point, group in _MARKS.items():
        fits = pc.match_substring_regex(cells, _NUMBER.format(point=re.escape(point), group=group))
        if (row := _first_not(fits)) is None:
            plain = pc.replace_substring(pc.replace_substring_regex(cells, rf"^\+|{group}", ""), point, ".")
            readings.append(plain.cast(pa.float64()))
        else:
            misfits.append(row)
    if not readings:
        raise fault(max(misfits), f"{cells[max(misfits)].as_py()!r:.60} is not a number like the others")
    if (row := _first_not(pc.equal(readings[0], readings[-1]))) is not None:
        one, other = (reading[row].as_py() for reading in readings)
        remedy = "Save the numbers with a decimal point, and without a mark between thousands"
        raise AmbiguousNumber(fault(row, f"{cells[row].as_py()!r} may mean {one:g} or {other:g}. {remedy}"))
    return readings[0]


def vectors_of(cells: pa.Array, fault: Fault, size: int | None) -> pa.Array:
    """All of `size` numbers, or else of as many as the first."""
    words = pc.utf8_split_whitespace(cells)
    lengths = pc.list_value_length(words)
    size = size or (lengths.drop_null()[0].as_py() if lengths.null_count < len(lengths) else 0)
    if (row := _first_not(pc.equal(lengths, size))) is not None:
        raise fault(row, f"a vector should hold {size} numbers between spaces, not {lengths[row].as_py()}")
    rows = pc.list_parent_indices(words)
    numbers = numbers_of(words.flatten(), lambda index, cause: fault(rows[index].as_py(), cause))
    if (index := _first_not(numbers.is_valid())) is not None:
        raise fault(rows[index].as_py(), "a vector lacks one of its numbers")
    offsets = np.concatenate([[0], np.cumsum(lengths.fill_null(0))])
    return pa.LargeListArray.from_arrays(offsets, numbers, mask=cells.is_null())


def _first_not(flags: pa.Array) -> int | None:
    """Nulls pass."""
    row = pc.index(flags, False).as_py()
    return None if row < 0 else row
