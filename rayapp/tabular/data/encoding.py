"""Cells as the numbers that a model takes, and its numbers in the original units."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError
from rayapp.tabular.config.features import UNKNOWN
from rayapp.tabular.config.schema import Config, LlmConfig
from rayapp.tabular.data.cells import BINARY_WORDS, TRUE_WORDS
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.dates import encoded_dates
from rayapp.tabular.data.rows import Ragged, Rows
from rayapp.tabular.data.tokens import END, MARKERS, START, UNK, pretrained_ids, tokens_of


def encode(config: Config, metadata: Metadata, first_row: int, table: pa.Table) -> Rows:
    """The table is filled, and has all the targets or none."""
    names = set(table.schema.names)
    columns, scored = {}, np.full(len(table), config.output_features[0].name in names)
    for feature in (one for one in config.features if one.name in names):
        cells = table[feature.name].combine_chunks()
        column = columns[feature.name] = encoded_column(cells, feature, metadata[feature.name], config)
        if hasattr(feature, "decoder") and feature.preprocessing.missing_value_strategy == "drop_row":
            scored &= cells.is_valid().to_numpy(zero_copy_only=False)
        if feature.type == "category":
            if hasattr(feature, "decoder"):
                scored &= column >= 0
            column[column < 0] = 0  # With no <UNK> to stand for a new label, the most frequent one does.
    return Rows(first_row + np.arange(len(table)), columns, scored)


def original_units(values: np.ndarray, feature: Any, facts: dict[str, Any]) -> np.ndarray:
    values = values.astype(np.float64)
    if getattr(feature.preprocessing, "normalization", None) == "log1p":
        return np.expm1(np.minimum(values, 100))
    centre, scale = _centre_and_scale(feature, facts)
    return values * scale + centre


def _centre_and_scale(feature: Any, facts: dict[str, Any]) -> tuple[float, float]:
    match getattr(feature.preprocessing, "normalization", None):
        case "zscore":
            return facts["mean"], facts["std"] or 1.0
        case "minmax":
            return facts["min"], facts["max"] - facts["min"] or 1.0
        case "iq":
            return facts["q2"], facts["q3"] - facts["q1"] or 1.0
    return 0.0, 1.0


def encoded_column(cells: pa.Array, feature: Any, facts: dict[str, Any], config: Config) -> Any:
    if isinstance(config, LlmConfig):  # It is tokenized as SFT does it.
        return cells.fill_null("").to_numpy(zero_copy_only=False)
    if tokenizer := config.tokenizer_of(feature):
        return _ragged(pretrained_ids(cells.to_pylist(), feature, tokenizer, facts["max_sequence_length"]))
    if feature.type == "number":
        numbers, (centre, scale) = cells.fill_null(0).to_numpy(), _centre_and_scale(feature, facts)
        return (
            np.log1p(numbers)
            if feature.preprocessing.normalization == "log1p"
            else (numbers - centre) / scale
        )
    if feature.type == "date":
        return encoded_dates(cells, facts["mean"], facts["std"])
    if feature.type == "vector":
        vectors = np.zeros((len(cells), facts["vector_size"]), np.float32)
        vectors[cells.is_valid().to_numpy(zero_copy_only=False)] = (
            cells.flatten().to_numpy().reshape(-1, vectors.shape[1])
        )
        return vectors
    if feature.type in ("binary", "category"):
        coded = cells.dictionary_encode(null_encoding="encode")
        labels = [next(iter(one), None) for one in tokens_of(coded.dictionary.to_pylist(), feature)]
        values = _truths(labels, feature, facts) if feature.type == "binary" else _classes(labels, facts)
        return values[coded.indices.to_numpy()]

    ids = {token: number for number, token in enumerate(facts["idx2str"])}
    rows = tokens_of(cells.to_pylist(), feature)
    if feature.type in ("sequence", "text"):
        ids |= dict.fromkeys(MARKERS, UNK)  # A cell that spells a marker does not end its row.
        room = facts["max_sequence_length"] - 2
        return _ragged([[START, *[ids.get(token, UNK) for token in row[:room]], END] for row in rows])
    unknown = ids.get(UNKNOWN, 0)
    items = [[ids.get(token, unknown) for token in row] for row in rows]
    return _ragged([sorted(set(row)) for row in items] if feature.type == "set" else items)


def _ragged(rows: Sequence[Sequence[int]]) -> Ragged:
    return Ragged.of(np.fromiter(itertools.chain.from_iterable(rows), np.int32), list(map(len, rows)))


def _classes(labels: list[str | None], facts: dict[str, Any]) -> np.ndarray:
    """-1 for a label that the vocabulary has no place for."""
    ids = {label: number for number, label in enumerate(facts["idx2str"])}
    alike = {_meaning(label): number for label, number in reversed(ids.items())}
    unknown = ids.get(UNKNOWN, -1)
    return np.array([ids.get(label, alike.get(_meaning(label), unknown)) for label in labels], np.int32)


def _meaning(label: str | None) -> Any:
    """pandas turns 1 into 1.0 beside a missing cell, and spreadsheets turn True into TRUE."""
    if label is None or label.lower() in ("true", "false"):
        return label and label.lower()
    with suppress(ValueError):
        if abs(number := float(label)) < 2**53:
            return number
    return label


def _truths(labels: list[str | None], feature: Any, facts: dict[str, Any]) -> np.ndarray:
    known = {None: False} | facts.get("str2bool", {})
    for label in labels:
        if label not in known and str(label).lower() not in BINARY_WORDS:
            expected = " nor ".join(map(repr, facts.get("bool2str", ["False", "True"])))
            raise UserError(f"In the column {feature.column!r}, {label!r:.60} is neither {expected}.")
    return np.array([known.get(label, str(label).lower() in TRUE_WORDS) for label in labels], bool)
