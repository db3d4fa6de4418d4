"""Encodes cells as a model's inputs, and converts its numeric outputs back to the original units."""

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
from rayapp.tabular.data.dates import encode_dates
from rayapp.tabular.data.rows import Ragged, Rows
from rayapp.tabular.data.tokens import END, SPECIAL_TOKENS, START, UNK, pretrained_ids, tokenize


def encode(config: Config, metadata: Metadata, chunk: tuple[int, pa.Table]) -> Rows:
    """Encode a chunk from `chunks_of`, whose missing cells are filled. It has all the targets or none."""
    first_row, table = chunk
    names = set(table.schema.names)
    columns, scored = {}, np.full(len(table), config.output_features[0].name in names)
    for feature in (one for one in config.features if one.name in names):
        cells = table[feature.name].combine_chunks()
        column = columns[feature.name] = encode_column(cells, feature, metadata[feature.name], config)
        if hasattr(feature, "decoder") and feature.preprocessing.missing_value_strategy == "drop_row":
            scored &= cells.is_valid().to_numpy(zero_copy_only=False)
        if feature.type == "category":
            if hasattr(feature, "decoder"):
                scored &= column >= 0
            column[column < 0] = 0  # With no <UNK> to stand for a new label, the most frequent one does.
    return Rows(first_row + np.arange(len(table)), columns, scored)


def original_units(values: np.ndarray, feature: Any, metadata: dict[str, Any]) -> np.ndarray:
    values = values.astype(np.float64)
    if feature.type == "vector":
        return values
    if feature.preprocessing.normalization == "log1p":
        return np.expm1(np.minimum(values, 100))
    centre, scale = _centre_and_scale(feature, metadata)
    return values * scale + centre


def _centre_and_scale(feature: Any, metadata: dict[str, Any]) -> tuple[float, float]:
    match feature.preprocessing.normalization:
        case "zscore":
            return metadata["mean"], metadata["std"] or 1.0
        case "minmax":
            return metadata["min"], metadata["max"] - metadata["min"] or 1.0
        case "iq":
            return metadata["q2"], metadata["q3"] - metadata["q1"] or 1.0
    return 0.0, 1.0


def encode_column(cells: pa.Array, feature: Any, metadata: dict[str, Any], config: Config) -> Any:
    if isinstance(config, LlmConfig):  # It is tokenized as SFT does it.
        return cells.fill_null("").to_numpy(zero_copy_only=False)
    if tokenizer := config.tokenizer_of(feature):
        return _ragged(pretrained_ids(cells.to_pylist(), feature, tokenizer, metadata["max_sequence_length"]))
    if feature.type == "number":
        numbers, (centre, scale) = cells.fill_null(0).to_numpy(), _centre_and_scale(feature, metadata)
        is_log = feature.preprocessing.normalization == "log1p"
        return np.log1p(numbers) if is_log else (numbers - centre) / scale
    if feature.type == "date":
        return encode_dates(cells, metadata["mean"], metadata["std"])
    if feature.type == "vector":
        vectors = np.zeros((len(cells), metadata["vector_size"]), np.float32)
        present = cells.is_valid().to_numpy(zero_copy_only=False)
        vectors[present] = cells.flatten().to_numpy().reshape(-1, vectors.shape[1])
        return vectors
    if feature.type in ("binary", "category"):
        coded = cells.dictionary_encode(null_encoding="encode")
        labels = [next(iter(one), None) for one in tokenize(coded.dictionary.to_pylist(), feature)]
        if feature.type == "binary":
            return _booleans(labels, feature, metadata)[coded.indices.to_numpy()]
        return _class_ids(labels, metadata)[coded.indices.to_numpy()]

    ids = {token: number for number, token in enumerate(metadata["idx2str"])}
    rows = tokenize(cells.to_pylist(), feature)
    if feature.type in ("sequence", "text"):
        ids |= dict.fromkeys(SPECIAL_TOKENS, UNK)  # Text that spells <EOS> must not end its row.
        max_tokens = metadata["max_sequence_length"] - 2
        return _ragged([[START, *[ids.get(token, UNK) for token in row[:max_tokens]], END] for row in rows])
    unknown = ids.get(UNKNOWN, 0)
    items = [[ids.get(token, unknown) for token in row] for row in rows]
    return _ragged([sorted(set(row)) for row in items] if feature.type == "set" else items)


def _ragged(rows: Sequence[Sequence[int]]) -> Ragged:
    return Ragged.of(np.fromiter(itertools.chain.from_iterable(rows), np.int32), list(map(len, rows)))


def _class_ids(labels: list[str | None], metadata: dict[str, Any]) -> np.ndarray:
    """Each label's id, or -1 if the vocabulary has neither it nor <UNK>."""
    ids = {label: number for number, label in enumerate(metadata["idx2str"])}
    alike = {_canonical(label): number for label, number in reversed(ids.items())}
    unknown = ids.get(UNKNOWN, -1)
    return np.array([ids.get(label, alike.get(_canonical(label), unknown)) for label in labels], np.int32)


def _canonical(label: str | None) -> Any:
    """pandas turns 1 into 1.0 beside a missing cell, and spreadsheets turn True into TRUE."""
    if label is None or label.lower() in ("true", "false"):
        return label and label.lower()
    with suppress(ValueError):
        if abs(number := float(label)) < 2**53:
            return number
    return label


def _booleans(labels: list[str | None], feature: Any, metadata: dict[str, Any]) -> np.ndarray:
    known = {None: False} | metadata.get("str2bool", {})
    for label in labels:
        if label not in known and str(label).lower() not in BINARY_WORDS:
            expected = " nor ".join(map(repr, metadata.get("bool2str", ["False", "True"])))
            raise UserError(f"In the column {feature.column!r}, {label!r:.60} is neither {expected}.")
    return np.array([known.get(label, str(label).lower() in TRUE_WORDS) for label in labels], bool)
