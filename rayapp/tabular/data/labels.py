"""Labels that a model is scored on, and that none of its training rows has."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rayapp.errors import first_few
from rayapp.tabular.config.features import UNKNOWN
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.encoding import encoded_column
from rayapp.tabular.data.rows import Ragged, Rows

UNTRAINED = "untrained_labels"
"""The key of an output's metadata that lists them. Its vocabulary is of all splits."""


def with_untrained_labels(config: Config, metadata: Metadata, training: Rows) -> Metadata:
    found = {}
    for feature in _labelled(config):
        names = _names(metadata[feature.name])
        untrained = np.setdiff1d(np.arange(len(names)), _ids(training.columns[feature.name])[0])
        if labels := [names[number] for number in untrained if names[number] != UNKNOWN]:
            found[feature.name] = metadata[feature.name] | {UNTRAINED: labels}
    return metadata | found


def warnings_of_splits(config: Config, metadata: Metadata, splits: dict[str, Rows]) -> Iterator[str]:
    for feature in _labelled(config):
        names, trained = _names(metadata[feature.name]), _ids(splits["training"].columns[feature.name])[0]
        for split, rows in splits.items():
            ids, owners = _ids(rows.columns[feature.name])
            if (new := ~np.isin(ids, trained)).any():
                labels = [names[number] for number in np.unique(ids[new])]
                yield _warning(feature, f"{len(set(owners[new])):,} of {len(rows):,} {split} rows", labels)
    for feature in config.output_features:
        if feature.type in ("text", "sequence"):
            yield from _warnings_of_texts(feature, metadata[feature.name], splits)


def warnings_of_table(config: Config, metadata: Metadata, table: pa.Table) -> Iterator[str]:
    """Of filled columns, on which a saved model is to be scored."""
    for feature in _labelled(config):
        facts, cells = metadata[feature.name], table[feature.name].combine_chunks().drop_null()
        names, untrained = _names(facts), {*facts.get(UNTRAINED, ()), UNKNOWN}
        ids, owners = _ids(encoded_column(cells, feature, facts, config))
        unknown = [-1, *(number for number, name in enumerate(names) if name in untrained)]
        if len(rows := np.unique(owners[np.isin(ids, unknown)])):
            labels = cells.take(rows).unique().to_pylist()
            yield _warning(feature, f"{len(rows):,} of {len(table):,} rows", labels)


def _warnings_of_texts(feature: Any, facts: dict[str, Any], splits: dict[str, Rows]) -> Iterator[str]:
    """Texts are labels in effect, if training has each of them twice on average."""
    trained = set(_texts(splits["training"].columns[feature.name], facts))
    for split, rows in splits.items() if 2 * len(trained) <= len(splits["training"]) else ():
        if new := Counter(text for text in _texts(rows.columns[feature.name], facts) if text not in trained):
            yield _warning(feature, f"{new.total():,} of {len(rows):,} {split} rows", list(new))


def _texts(column: Any, facts: dict[str, Any]) -> Iterator[str]:
    if not isinstance(column, Ragged):
        return iter(column)
    rows = (column.values[start + 1 : end - 1].tolist() for start, end in itertools.pairwise(column.offsets))
    return (re.sub(r" (?=\W)", "", " ".join(facts["idx2str"][number] for number in row)) for row in rows)


def _labelled(config: Config) -> list[Any]:
    return [one for one in config.output_features if one.type in ("category", "binary", "set")]


def _names(facts: dict[str, Any]) -> list[str]:
    return facts.get("idx2str") or facts.get("bool2str") or ["False", "True"]


def _ids(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """And the row of each."""
    if isinstance(column, Ragged):
        return column.values, column.owners
    return column.ravel().astype(np.int64), np.arange(len(column))


def _warning(feature: Any, rows: str, labels: list[str]) -> str:
    shown = first_few([repr(label[:40]) for label in labels])
    return (
        f"{rows} have labels in {feature.column!r} that no training row has: {shown}. The model does not "
        "learn to predict them. If they are other spellings of its labels, correct them."
    )
