"""Infers the format of dates, parses them, and encodes them as a model's inputs."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError, brief
from rayapp.tabular.data.cells import CellError, without_placeholders

ISO = "ISO8601"
ENCODED_WIDTH = 15

_ISO = re.compile(r"\d{4}-\d\d")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_MONTH = re.compile(r"(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
# pandas guesses none of these, and few times with AM or PM.
_UNGUESSED = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%Y年%m月%d日", "%b %Y", "%B %Y")
_TIME = re.compile(r"(,? )\d\d?:\d\d(:\d\d)?(?:( ?)([AaPp][Mm]))?$")
_SECONDS_IN_A_DAY = 86_400
# Times are clipped to this many deviations, so that a placeholder such as 9999-12-31 cannot swamp the rest.
_MOST_DEVIATIONS = 10


def is_plain_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and cell.count(".") != 2


def date_formats(cells: Sequence[str]) -> list[str]:
    """One format for each way to read all cells as dates. 01/02/2024 has two; month-first comes first."""
    readings: dict[bytes, str] = {}
    for form in _candidate_formats(cells):
        fits_sample = not np.isnan(to_seconds(cells[:100], form)).any()
        if fits_sample and not np.isnan(seconds := to_seconds(cells, form)).any():
            readings.setdefault(seconds.tobytes(), form)
    forms = list(readings.values())
    return [form for form in forms if not re.match(r"%Y\W?%d", form)] or forms


def to_seconds(cells: Sequence[str], form: str) -> np.ndarray:
    """Seconds since 1970 in UTC, or NaN for a cell that does not fit. ISO dates fit any format."""
    import pandas as pd

    seconds, texts = np.full(len(cells), np.nan), np.array(cells, object)
    has_digits = np.array([any(map(str.isdigit, cell)) for cell in cells], bool)  # pandas reads "today" too.
    is_iso = np.array([bool(_ISO.match(cell)) for cell in cells], bool)
    for one, tried in ((form, is_iso if form == ISO else has_digits), (ISO, is_iso)):
        if (tried := tried & np.isnan(seconds)).any():
            read = pd.to_datetime(texts[tried], format=one, utc=True, errors="coerce").tz_localize(None)
            microseconds = read.to_numpy().astype("datetime64[us]").astype(np.int64)
            seconds[tried] = np.where(read.isna(), np.nan, microseconds / 1e6)
    return seconds


def infer_format(columns: Sequence[tuple[pa.Array, CellError]]) -> str | None:
    """The format that fits the most cells of a column, across all its files."""
    cells = pa.concat_arrays([cells for cells, _ in columns])
    if not (distinct := without_placeholders(cells).drop_null().unique().to_pylist()):
        return None
    if len(forms := date_formats(distinct)) > 1:
        differs = to_seconds(distinct, forms[0]) != to_seconds(distinct, forms[1])
        cell = distinct[int(differs.argmax())]
        cells, cell_error = next(column for column in columns if cell in column[0].to_pylist())
        remedy = f"Set its preprocessing.datetime_format to {forms[0]!r} or {forms[1]!r}"
        cause = f"the day or the month may come first in {cell!r:.60}. {remedy}"
        raise cell_error(cells.to_pylist().index(cell), cause)
    forms = forms or _candidate_formats(distinct)
    return min(forms, key=lambda form: np.isnan(to_seconds(distinct, form)).sum())


def parse_dates(cells: pa.Array, cell_error: CellError, form: str | None) -> pa.Array:
    """Parse dates into seconds since 1970."""
    form = form or infer_format([(cells, cell_error)]) or ISO
    coded = without_placeholders(cells).dictionary_encode()
    distinct = coded.dictionary.to_pylist()
    try:
        seconds = to_seconds(distinct, form)
    except (ValueError, re.error) as error:
        raise UserError(f"preprocessing.datetime_format: {brief(error)}") from None
    if (invalid := np.isnan(seconds)).any():
        cell, expected = distinct[int(invalid.argmax())], "2024-12-31" if form == ISO else repr(form)
        remedy = "Correct it, or set preprocessing.datetime_format"
        cause = f"{cell!r:.60} is not a date of the form {expected}. {remedy}"
        raise cell_error(cells.to_pylist().index(cell), cause)
    return pa.array(seconds).take(coded.indices)


def encode_dates(dates: pa.Array, mean: float, deviation: float) -> np.ndarray:
    """The standardized time, the weekday, the phases of the day, year and month, and a missing flag."""
    seconds = dates.fill_null(0).to_numpy()
    days = np.floor(seconds / _SECONDS_IN_A_DAY).astype(np.int64)
    day = days.astype("datetime64[D]")
    phases = [seconds / _SECONDS_IN_A_DAY - days]
    for unit in "YM":
        period = day.astype(f"datetime64[{unit}]")
        start, end = period.astype(day.dtype), (period + 1).astype(day.dtype)
        phases.append((day - start) / (end - start))
    angles = 2 * np.pi * np.column_stack(phases)
    time = np.clip((seconds - mean) / (deviation or np.inf), -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    missing = dates.is_null().to_numpy(zero_copy_only=False)
    known = np.column_stack([time, np.eye(7)[days % 7], np.sin(angles), np.cos(angles)])
    return np.column_stack([known * ~missing[:, None], missing]).astype(np.float32)


def _candidate_formats(cells: Sequence[str]) -> list[str]:
    others = (cell for cell in cells if not _ISO.match(cell) or cell.endswith(("M", "m")))
    if (first := next(others, None)) is None:
        return [ISO]
    forms = _candidates_for_cell(first := _MONTH.sub(lambda name: name[0].title(), first[:100]))
    if time := _TIME.search(first):
        before, seconds, space, am_pm = time.groups("")
        clock = f"{before}{'%I' if am_pm else '%H'}:%M{':%S' * bool(seconds)}{space}{'%p' * bool(am_pm)}"
        forms += [form + clock for form in _candidates_for_cell(first[: time.start()]) if form != ISO]
    return list(dict.fromkeys(forms))


def _candidates_for_cell(cell: str) -> list[str]:
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        guessed = [guess_datetime_format(cell, dayfirst=day_first) for day_first in (False, True)]
    forms = [form for form in guessed if form and re.search("%[yY]", form) and re.search("%[mbB]", form)]
    # May is its own abbreviation.
    others = [form.replace(*names) for form in forms for names in (("%B", "%b"), ("%b", "%B"))]
    return [*forms, *others, ISO, *_UNGUESSED]
