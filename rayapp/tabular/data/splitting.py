"""Assigns rows to the training (0), validation (1) and test (2) splits, and oversamples the first."""

import math
import zlib
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from rayapp.data.permutation import key_of, shuffled
from rayapp.errors import UserError
from rayapp.tabular.data.dates import date_formats, is_plain_number, to_seconds
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.sheet import Sheet

SPLITS = ("training", "validation", "test")
_MIN_HELD_OUT_ROWS = 3


def assign_splits(sheet: Sheet, kept: np.ndarray, split: Any, seed: int) -> np.ndarray:
    """The split of each row of the sheet, or -1 for a row that is not `kept`."""
    rows, splits = np.flatnonzero(kept), np.full(len(sheet), -1)
    if split.type == "fixed":
        splits[rows] = _fixed(sheet, split.column, rows)
    elif split.type == "hash":
        cells = sheet.column(split.column).take(rows).fill_null("").to_pylist()
        shares = np.array([zlib.crc32(cell.encode()) for cell in cells]) / 2**32
        splits[rows] = np.searchsorted(np.cumsum(split.probabilities[:2]), shares, "right")
    elif len(rows):
        ordered = rows[_order(sheet, rows, split, seed)]
        splits[ordered] = np.repeat([0, 1, 2], split_sizes(len(rows), split.probabilities))
    return splits


def split_sizes(rows: int, probabilities: list[float]) -> list[int]:
    shares = [Fraction(share).limit_denominator(10**6) for share in probabilities]
    training, validation = (share / sum(shares) * rows for share in shares[:2])
    held_out = [math.floor(validation), rows - math.ceil(training) - math.floor(validation)]
    held_out = [count and max(count, _MIN_HELD_OUT_ROWS) for count in held_out]
    if sum(held_out) >= rows:
        raise UserError(f"{rows} rows are too few to split by {probabilities}: none is left to train on.")
    return [rows - sum(held_out), *held_out]


def oversample_minority(
    rows: Rows, outputs: list[Any], ratio: float, seed: int, note: Callable[[str], None]
) -> Rows:
    """Repeat minority rows until there are `ratio` times as many as majority rows.

    Every row is kept, and copies are spread evenly. The seed picks the rows that get one copy more.
    """
    key = "preprocessing.oversample_minority"
    if [one.type for one in outputs] != ["binary"]:
        note(f"{key} has no effect: it needs exactly one output, of the type binary.")
        return rows
    labels = rows.columns[output := outputs[0].name]
    minority, majority = sorted((np.flatnonzero(labels), np.flatnonzero(~labels)), key=len)
    if not len(minority):
        raise UserError(
            f"{key} has no row to repeat: all {len(rows):,} training rows have the "
            f"same value of {output!r}. Add rows with the other value, or use a split of the type stratify."
        )
    if (wanted := round(ratio * len(majority))) <= len(minority):
        note(
            f"{key} of {ratio:g} adds no row: the training split already has "
            f"{len(minority):,} rows of the rarer value of {output!r}, and {len(majority):,} of the other."
        )
        return rows
    repeated = np.resize(minority[shuffled(len(minority), key_of(seed, "oversample"))], wanted)
    return rows[np.sort(np.concatenate([majority, repeated]))]


def _order(sheet: Sheet, rows: np.ndarray, split: Any, seed: int) -> np.ndarray:
    """Order the rows so that the first are for training and the last for test."""
    order = shuffled(len(rows), key_of(seed, "split"))
    if split.type == "random":
        return order
    cells = sheet.column(split.column).take(rows)
    if split.type == "datetime":
        return _by_date(cells.to_pylist(), rows, sheet.cell_error(split.column))
    # Each class is spread evenly over the order.
    classes = cells.fill_null("").dictionary_encode().indices.to_numpy()[order]
    counts, ranks = np.bincount(classes), np.argsort(np.argsort(classes, kind="stable"))
    within = ranks - (np.cumsum(counts) - counts)[classes]
    return order[np.argsort((within + 0.5) / counts[classes], kind="stable")]


def _by_date(texts: list[Any], rows: np.ndarray, cell_error: Callable[[int, str], UserError]) -> np.ndarray:
    if None in texts:
        raise cell_error(rows[texts.index(None)], "a date is missing, so the row belongs to no split")
    forms = [] if is_plain_number(texts[0]) else date_formats(texts)
    orders = [np.argsort(to_seconds(texts, form), kind="stable") for form in forms]
    if not orders or any((order != orders[0]).any() for order in orders):
        cause = "the day or the month may come first" if orders else "not all cells are dates of one form"
        raise cell_error(rows[0], f"{cause} (the first is {texts[0]!r:.60}). Write them as 2024-12-31")
    return orders[0]


def _fixed(sheet: Sheet, column: str, rows: np.ndarray) -> list[int]:
    known = {f"{number}{end}": number for number in range(3) for end in ("", ".0")}
    cells = sheet.column(column).take(rows).to_pylist()
    for row, cell in zip(rows, cells, strict=True):
        if cell not in known:
            raise sheet.cell_error(column)(row, f"a fixed split needs 0, 1 or 2, not {cell or ''!r:.60}")
    return [known[cell] for cell in cells]
