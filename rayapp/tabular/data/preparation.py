"""Turns the files of a table into its metadata and its encoded splits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data import columns
from rayapp.tabular.data.columns import Metadata, complete_rows, feature_columns, fill_missing
from rayapp.tabular.data.encoding import encode
from rayapp.tabular.data.labels import with_untrained_labels
from rayapp.tabular.data.metadata import build_metadata, count_tokens
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.sheet import Sheet, read_sheet
from rayapp.tabular.data.splitting import SPLITS, assign_splits, oversample_minority

ROWS_PER_TASK = 20_000

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
"""Applies a function to items, perhaps on a cluster. Results may come in any order."""
Note = Callable[[str], None]


class Sources(NamedTuple):
    paths: dict[str, str]
    """Either `dataset`, or `training_set` and perhaps `validation_set` and `test_set`."""
    format: str = "auto"
    header: tuple[str, ...] = ()
    """The columns of CSV and TSV files that do not name them."""


@dataclass(frozen=True)
class Prepared:
    metadata: Metadata
    splits: dict[str, Rows]

    def rows(self, split: str) -> Rows:
        """A split's rows in the input's order, without the copies of oversampling. `full` is all three."""
        names = [name for name in SPLITS if len(self.splits[name])] if split == "full" else [split]
        rows = Rows.joined([self.splits[name] for name in names])
        return rows[np.unique(rows.numbers, return_index=True)[1]]


def prepare(
    config: Config, sources: Sources, seed: int, metadata: Metadata | None, map: Map, note: Note
) -> Prepared:
    """Read, split and encode a table. If `metadata` is given, it is used instead of being computed."""
    table, split_ids, spellings = _read(config, sources, seed, metadata, note)
    if not (split_ids == 0).any():
        raise UserError("No row is left to train on.")
    for feature in config.input_features:
        if table[feature.name].null_count == len(table):
            note(f"The column {feature.column!r} is empty in every row.")

    given = metadata or {}
    settings = {}
    for one in config.features:
        preprocessing = _preprocessing_of(one, table, given.get(one.name, {}))
        settings[one.name] = {"preprocessing": preprocessing | spellings[one.name]}
    table = fill_missing(table, config.features, settings)
    chunks = list(chunks_of(table, ROWS_PER_TASK))
    if metadata is None:
        counts = map(functools.partial(count_tokens, config), [chunk for _, chunk in chunks])
        metadata = build_metadata(config, table, counts)
        for feature in config.output_features:
            true = metadata[feature.name].get("fallback_true_label")
            if true and feature.preprocessing.fallback_true_label is None:
                remedy = "To choose, set preprocessing.fallback_true_label."
                note(f"{feature.name}: {true!r} counts as true. {remedy}")
    metadata = {name: metadata[name] | settings[name] for name in settings}

    parts = map(functools.partial(encode, config, metadata), chunks)
    rows = Rows.joined(sorted(parts, key=lambda part: part.numbers[0]))
    if unknown := int((~rows.scored).sum()):
        note(f"Left out {unknown:,} rows, whose label is not in the given metadata.")
    splits = {name: rows.where(rows.scored & (split_ids == number)) for number, name in enumerate(SPLITS)}
    if not len(training := splits["training"]):
        raise UserError("No row is left to train on.")
    if ratio := config.preprocessing.oversample_minority:
        splits["training"] = oversample_minority(training, config.output_features, ratio, seed, note)
    if not given:
        metadata = with_untrained_labels(config, metadata, splits["training"])
    return Prepared(metadata, splits)


def table_to_predict(
    sheet: Sheet, config: Config, metadata: Metadata, targets: bool, split: str, seed: int
) -> pa.Table:
    """A split's feature columns, with missing cells filled. Training's seed gives training's split."""
    features = config.features if targets else config.input_features
    table = feature_columns(sheet, config, features, metadata)
    if split == "full":
        return fill_missing(table, features, metadata)
    outputs = [one for one in config.output_features if sheet.find(one.column) is not None]
    present = config.input_features + outputs
    kept = complete_rows(table if targets else feature_columns(sheet, config, present, metadata), present)
    split_ids = assign_splits(sheet, kept, config.preprocessing.split, seed)[kept]
    if not (wanted := split_ids == SPLITS.index(split)).any():
        raise UserError(f"The {split} split of {sheet.name} has no rows.")
    return fill_missing(table.filter(kept), features, metadata).filter(wanted)


def chunks_of(table: pa.Table, size: int) -> Iterator[tuple[int, pa.Table]]:
    """Yield each chunk's first row and a copy of it. A slice would take the whole table to another process."""
    for start in range(0, len(table), size):
        yield start, table.take(np.arange(start, min(start + size, len(table))))


def _read(
    config: Config, sources: Sources, seed: int, metadata: Metadata | None, note: Note
) -> tuple[pa.Table, np.ndarray, dict[str, dict[str, Any]]]:
    """The rows that are kept, the split of each, and how each feature's cells are spelled."""
    needed = columns.columns_needed(config)
    sheets = [read_sheet(path, sources.format, needed, sources.header) for path in sources.paths.values()]
    spellings = columns.infer_spellings(sheets, config, metadata, note)
    known = {name: (metadata or {}).get(name, {}) | {"preprocessing": one} for name, one in spellings.items()}
    tables, assigned = [], []
    for role, sheet in zip(sources.paths, sheets, strict=True):
        tables.append(table := feature_columns(sheet, config, config.features, known))
        for feature in config.features:  # The vectors in later files must have the same size.
            if feature.type == "vector" and len(vectors := table[feature.name].drop_null()):
                known[feature.name]["vector_size"] = len(vectors[0])
        kept = complete_rows(table, config.features)
        if role == "dataset":
            assigned.append(assign_splits(sheet, kept, config.preprocessing.split, seed))
        else:
            assigned.append(np.where(kept, SPLITS.index(role.removesuffix("_set")), -1))
    table, split_ids = pa.concat_tables(tables).combine_chunks(), np.concatenate(assigned)
    if dropped := int((split_ids < 0).sum()):
        lacking = [one for one in config.features if not complete_rows(table, [one]).all()]
        names = " or ".join(repr(one.column) for one in lacking)
        advice = columns.advice_on_missing(sheets, lacking, known)
        cause = f"{dropped:,} of {len(split_ids):,} rows have no cell in {names}"
        if not (split_ids == 0).any():
            raise UserError(f"No row is left to train on: {cause}.{advice}")
        note(f"{cause}, and are left out.{advice}")
        table, split_ids = table.filter(split_ids >= 0), split_ids[split_ids >= 0]
    return table, split_ids, spellings


def _preprocessing_of(feature: Any, table: pa.Table, given: dict[str, Any]) -> dict[str, Any]:
    """A feature's `preprocessing` with its fill value. A mean or mode in the given metadata is kept."""
    earlier = given.get("preprocessing") or {}
    same = earlier.get("missing_value_strategy") == feature.preprocessing.missing_value_strategy
    learnt = same and earlier["missing_value_strategy"] in ("fill_with_mean", "fill_with_mode")
    value = earlier.get("computed_fill_value") if learnt else None
    value = columns.fill_value(feature, table[feature.name]) if value is None else value
    return feature.preprocessing.model_dump(mode="json") | {"computed_fill_value": value}
