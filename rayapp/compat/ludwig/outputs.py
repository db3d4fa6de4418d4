"""Predictions and statistics as the files that Ludwig writes."""

import csv
import io
import itertools
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from rayapp import storage
from rayapp.tabular.console import Console
from rayapp.tabular.data.rows import Ragged

_NAME_BYTES = 200
# Text that a spreadsheet would run. Labels such as "-1 (bad)" and @user are harmless, and stay as they are.
_FORMULA = re.compile(r"\s*(=.|[-+@].*([^\W\d]\w{0,40}\s*\(|\|))", re.DOTALL)


def write_statistics(options: Namespace, metrics: dict[str, Any], folder: str, console: Console) -> None:
    console.show_metrics(metrics)
    if not options.skip_save_eval_stats:
        storage.write_json(storage.join(folder, "test_statistics.json"), metrics, indent=2)


def write_predictions(options: Namespace, table: pa.Table, folder: str) -> None:
    tables, arrays = not options.skip_save_predictions, not options.skip_save_unprocessed_output
    if tables:
        with storage.atomic_writer(storage.join(folder, "predictions.parquet")) as file:
            pyarrow.parquet.write_table(table, file)
    for name, chunks in zip(file_names(table.schema.names), table.columns, strict=True):
        column = chunks.combine_chunks()
        if tables:
            with io.TextIOWrapper(_open(storage.join(folder, f"{name}.csv")), "utf-8", newline="") as text:
                csv.writer(text, lineterminator="\n").writerows(_csv_rows(column))
        if arrays:
            with _open(storage.join(folder, f"{name}.npy")) as file:
                np.save(file, _array(column), allow_pickle=False)


def file_names(columns: list[str]) -> list[str]:
    """Name each column's file. Labels that differ only in their punctuation get a number."""
    taken: dict[str, None] = {}
    for column in columns:
        start, between, label = column.partition("_probabilities_")
        name = safe_name(start + between + re.sub(r"\W", "_", label).rstrip("_"))
        others = (f"{name}_{number}" for number in itertools.count(1))
        taken[next(one for one in itertools.chain([name], others) if one not in taken)] = None
    return list(taken)


def safe_name(text: str) -> str:
    """Make text a file name that cannot leave its folder and is not too long."""
    return re.sub(r"[/\\\x00-\x1f]", "_", text).encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")


def _open(uri: str) -> IO[bytes]:
    """Open a file to write. Not atomically: syncing a file for each label would take longer than predicting."""
    fs, path = storage.filesystem(uri)
    if not storage.is_local(uri):
        return fs.open(path, "wb")
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    return open(path, "wb")


def _csv_rows(column: pa.Array) -> Iterator[list[Any]]:
    nested = pa.types.is_nested(column.type)
    values = column.flatten() if nested else column
    if pa.types.is_floating(values.type):
        cells = values.cast(pa.string()).to_pylist()
    else:
        plain = values.to_pylist()
        cells = [f"'{one}" if isinstance(one, str) and _FORMULA.match(one) else one for one in plain]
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
