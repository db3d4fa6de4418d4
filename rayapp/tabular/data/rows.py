"""Encoded rows, held column by column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Ragged:
    """Lists of ids of different lengths, stored end to end."""

    values: np.ndarray
    offsets: np.ndarray
    """Where each list begins, and where the last ends."""

    @classmethod
    def of(cls, values: Any, lengths: Any) -> "Ragged":
        return cls(np.asarray(values, np.int32), np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: np.ndarray) -> "Ragged":
        starts, lengths = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Ragged.of(self.values[shifts + np.arange(len(shifts))], lengths)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def row_ids(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def mask(self, width: int | None = None) -> np.ndarray:
        """Where the values stand when the rows are padded on the right."""
        return np.arange(width or self.lengths.max()) < self.lengths[:, None]

    def padded(self, pad: int, width: int | None = None) -> np.ndarray:
        mask = self.mask(width)
        padded = np.full(mask.shape, pad, np.int64)
        padded[mask] = self.values
        return padded

    def multi_hot(self, size: int) -> np.ndarray:
        """For each row, whether it holds each id."""
        flags = np.zeros((len(self), size), bool)
        flags[self.row_ids, self.values] = True
        return flags


@dataclass(frozen=True)
class Rows:
    numbers: np.ndarray
    """Each row's position in the input."""
    columns: dict[str, Any]
    """An array or a Ragged for each feature."""
    scored: np.ndarray
    """Whether all of a row's targets are given, and are labels that the model knows."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Rows(self.numbers[rows], columns, self.scored[rows])

    def where(self, flags: np.ndarray) -> "Rows":
        return self if flags.all() else self[np.flatnonzero(flags)]

    def chunks(self, size: int) -> Iterator["Rows"]:
        return (self[np.arange(start, min(start + size, len(self)))] for start in range(0, len(self), size))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        columns = {name: _concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        numbers = np.concatenate([part.numbers for part in parts])
        return cls(numbers, columns, np.concatenate([part.scored for part in parts]))


def _concatenate(parts: list[Any]) -> Any:
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    values = np.concatenate([part.values for part in parts])
    return Ragged.of(values, np.concatenate([part.lengths for part in parts]))


def to_arrow(column: Any) -> pa.Array:
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.offsets, column.values)
    if column.ndim == 2:
        return pa.ListArray.from_arrays(np.arange(len(column) + 1) * column.shape[1], column.ravel())
    return pa.array(column, pa.large_string() if column.dtype == object else None)


def from_arrow(column: pa.Array) -> Any:
    if not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    values = column.flatten().to_numpy()
    if pa.types.is_integer(column.type.value_type):
        return Ragged.of(values, column.value_lengths().to_numpy())
    return values.reshape(len(column), -1 if len(column) else 0)
