"""Warns of labels that a model is scored on but that no training row has."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rayapp.errors import first_few
from rayapp.tabular.config.features import UNKNOWN
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.encoding import encode_column
from rayapp.tabular.data.rows import Ragged, Rows

UNTRAINED = "untrained_labels"
"""The key that lists such labels in an output's metadata, whose vocabulary covers all splits."""


def with_untrained_labels(config: Config, metadata: Metadata, training: Rows) -> Metadata:
    found = {}
    for feature in _class_outputs(config):
        names = _label_names(metadata[feature.name])
        untrained = np.delete(np.array(names, object), _ids(training.columns[feature.name])[0])
        if labels := [name for name in untrained if name != UNKNOWN]:
            found[feature.name] = metadata[feature.name] | {UNTRAINED: labels}
    return metadata | found


def split_label_warnings(config: Config, metadata: Metadata, splits: dict[str, Rows]) -> Iterator[str]:
    for feature in _class_outputs(config):
        names = _label_names(metadata[feature.name])
        trained, _ = _ids(splits["training"].columns[feature.name])
        for split, rows in splits.items():
            ids, row_ids = _ids(rows.columns[feature.name])
            if (new := ~np.isin(ids, trained)).any():
                labels = [names[number] for number in np.unique(ids[new])]
                yield _warning(feature, f"{len(set(row_ids[new])):,} of {len(rows):,} {split} rows", labels)
    for feature in config.output_features:
        if feature.type in ("text", "sequence"):
            yield from _text_label_warnings(feature, metadata[feature.name], splits)


def table_label_warnings(config: Config, metadata: Metadata, table: pa.Table) -> Iterator[str]:
    """The warnings for a table on which a saved model is about to be scored."""
    for feature in _class_outputs(config):
        own, cells = metadata[feature.name], table[feature.name].combine_chunks().drop_null()
        names, untrained = _label_names(own), {*own.get(UNTRAINED, ()), UNKNOWN}
        ids, row_ids = _ids(encode_column(cells, feature, own, config))
        unknown = [-1, *(number for number, name in enumerate(names) if name in untrained)]
        if len(rows := np.unique(row_ids[np.isin(ids, unknown)])):
            labels = cells.take(rows).unique().to_pylist()
            yield _warning(feature, f"{len(rows):,} of {len(table):,} rows", labels)


def _text_label_warnings(feature: Any, metadata: dict[str, Any], splits: dict[str, Rows]) -> Iterator[str]:
    """Texts count as labels if each occurs at least twice on average in the training split."""
    trained = set(_texts(splits["training"].columns[feature.name], metadata))
    for split, rows in splits.items() if 2 * len(trained) <= len(splits["training"]) else ():
        if new := [text for text in _texts(rows.columns[feature.name], metadata) if text not in trained]:
            yield _warning(feature, f"{len(new):,} of {len(rows):,} {split} rows", list(dict.fromkeys(new)))


def _texts(column: Any, metadata: dict[str, Any]) -> Iterator[str]:
    if not isinstance(column, Ragged):
        return iter(column)
    rows = (column.values[start + 1 : end - 1].tolist() for start, end in itertools.pairwise(column.offsets))
    return (re.sub(r" (?=\W)", "", " ".join(metadata["idx2str"][number] for number in row)) for row in rows)


def _class_outputs(config: Config) -> list[Any]:
    return [one for one in config.output_features if one.type in ("category", "binary", "set")]


def _label_names(metadata: dict[str, Any]) -> list[str]:
    return metadata.get("idx2str") or metadata.get("bool2str") or ["False", "True"]


def _ids(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column's label ids, and the row of each."""
    if isinstance(column, Ragged):
        return column.values, column.row_ids
    return column.ravel().astype(np.int64), np.arange(len(column))


def _warning(feature: Any, rows: str, labels: list[str]) -> str:
    shown = first_few([repr(label[:40]) for label in labels])
    return (
        f"{rows} have labels in {feature.column!r} that no training row has: {shown}. The model does not "
        "learn to predict them. If they are other spellings of its labels, correct them."
    )
