"""Predictions and statistics as the files that Ludwig writes."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from rayapp import storage
from rayapp.compat.ludwig.console import Console
from rayapp.tabular.data.rows import Ragged

_NAME_BYTES = 200
# Labels such as "-1 (bad)", + and @user call nothing, and scripts compare them with the data's.
_FORMULA = re.compile(r"\s*(=.|[-+@].*([^\W\d]\w{0,40}\s*\(|\|))", re.DOTALL)


def write_statistics(figures: dict[str, Any], folder: str | None, console: Console) -> None:
    console.figures(figures)
    if folder:
        storage.write_json(storage.join(folder, "test_statistics.json"), figures, indent=2)


def write_predictions(table: pa.Table, folder: str, tables: bool, arrays: bool) -> None:
    if tables:
        with storage.atomic_writer(storage.join(folder, "predictions.parquet")) as file:
            pyarrow.parquet.write_table(table, file)
    for name, chunks in zip(file_names(table.schema.names), table.columns, strict=True):
        column = chunks.combine_chunks()
        if tables:
            with (
                _writer(storage.join(folder, f"{name}.csv")) as file,
                io.TextIOWrapper(file, "utf-8", newline="") as text,
            ):
                csv.writer(text, lineterminator="\n").writerows(_csv_rows(column))
        if arrays:
            with _writer(storage.join(folder, f"{name}.npy")) as file:
                np.save(file, _array(column), allow_pickle=False)


def file_names(columns: list[str]) -> list[str]:
    """Labels that differ only in their punctuation get a number."""
    taken: dict[str, None] = {}
    for column in columns:
        start, between, label = column.partition("_probabilities_")
        name = safe_name(start + between + re.sub(r"\W", "_", label).rstrip("_"))
        others = (f"{name}_{number}" for number in itertools.count(1))
        taken[next(one for one in itertools.chain([name], others) if one not in taken)] = None
    return list(taken)


def safe_name(text: str) -> str:
    """It stays inside its folder, and within the length that a file's name may have."""
    return re.sub(r"[/\\\x00-\x1f]", "_", text).encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")


@contextmanager
def _writer(uri: str) -> Iterator[IO[bytes]]:
    """Not atomic: with a file for each label, waiting for the disk would take longer than predicting."""
    fs, path = storage.filesystem(uri)
    if storage.is_local(uri):
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    with open(path, "wb") if storage.is_local(uri) else fs.open(path, "wb") as file:
        yield file


def _csv_rows(column: pa.Array) -> Iterator[list[Any]]:
    nested = pa.types.is_nested(column.type)
    values = column.flatten() if nested else column
    if pa.types.is_floating(values.type):
        cells = values.cast(pa.string()).to_pylist()
    else:
        cells = [
            f"'{one}" if isinstance(one, str) and _FORMULA.match(one) else one for one in values.to_pylist()
        ]
    ends = np.cumsum(column.value_lengths()).tolist() if nested else range(1, len(cells) + 1)
    return (cells[start:end] for start, end in itertools.pairwise([0, *ends]))


def _array(column: pa.Array) -> np.ndarray:
    """Lists of unequal length are padded, since NumPy would otherwise pickle them."""
    nested = pa.types.is_nested(column.type)
    values = (column.flatten() if nested else column).to_numpy(zero_copy_only=False)
    values = values.astype(str) if values.dtype == object else values
    if not nested:
        return values
    given = Ragged.of([], column.value_lengths().to_numpy()).mask()
    padded = np.zeros(given.shape, values.dtype)
    padded[given] = values
    return padded
