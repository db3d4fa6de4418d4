"""From the files of a table to its metadata and its encoded splits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import (
    Metadata,
    columns_needed,
    complete_rows,
    feature_columns,
    fill_value,
    filled,
)
from rayapp.tabular.data.encoding import encode
from rayapp.tabular.data.labels import with_untrained_labels
from rayapp.tabular.data.metadata import count_tokens, describe
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.sheet import Sheet, read_sheet
from rayapp.tabular.data.spellings import advice_on_missing, learn_spellings
from rayapp.tabular.data.splitting import SPLITS, assign

ROWS_PER_TASK = 20_000

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
"""Results may come in any order."""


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
        """In the order of the input. `full` is all three."""
        if split != "full":
            return self.splits[split]
        whole = Rows.joined([rows for rows in self.splits.values() if len(rows)])
        return whole[np.argsort(whole.numbers)]


def prepare(
    config: Config,
    sources: Sources,
    seed: int,
    metadata: Metadata | None,
    map: Map,
    note: Callable[[str], None],
) -> Prepared:
    """Given `metadata`, nothing is learnt from these rows."""
    table, places, spellings = _read(config, sources, seed, metadata, note)
    if not (places == 0).any():
        raise UserError("No row is left to train on.")
    for feature in config.input_features:
        if table[feature.name].null_count == len(table):
            note(f"The column {feature.column!r} is empty in every row.")

    given = metadata or {}
    settings = {
        one.name: {"preprocessing": _settings(one, table, given.get(one.name, {})) | spellings[one.name]}
        for one in config.features
    }
    table = filled(table, config.features, settings)
    chunks = list(chunks_of(table, ROWS_PER_TASK))
    if metadata is None:
        metadata = describe(
            config, table, map(functools.partial(count_tokens, config), [one for _, one in chunks])
        )
        for feature in config.output_features:
            if (true := metadata[feature.name].get("fallback_true_label")) and (
                feature.preprocessing.fallback_true_label is None
            ):
                note(
                    f"{feature.name}: {true!r} counts as true. To choose, set preprocessing.fallback_true_label."
                )
    metadata = {name: metadata[name] | settings[name] for name in settings}

    parts = map(functools.partial(_encode_chunk, config, metadata), chunks)
    rows = Rows.joined(sorted(parts, key=lambda part: part.numbers[0]))
    if unknown := int((~rows.scored).sum()):
        note(f"Left out {unknown:,} rows, whose label is not in the given metadata.")
    splits = {name: rows.where(rows.scored & (places == place)) for place, name in enumerate(SPLITS)}
    if not len(splits["training"]):
        raise UserError("No row is left to train on.")
    return Prepared(
        metadata if given else with_untrained_labels(config, metadata, splits["training"]), splits
    )


def to_predict(
    sheet: Sheet, config: Config, metadata: Metadata, targets: bool, split: str, seed: int
) -> pa.Table:
    """The filled columns of a split's rows. The seed of training gives the split that training had."""
    features = config.features if targets else config.input_features
    table = feature_columns(sheet, config, features, metadata)
    if split == "full":
        return filled(table, features, metadata)
    present = [*config.input_features, *(one for one in config.output_features if sheet.has(one.column))]
    kept = complete_rows(table if targets else feature_columns(sheet, config, present, metadata), present)
    places = assign(sheet, kept, config.preprocessing.split, seed)[kept]
    if not (wanted := places == SPLITS.index(split)).any():
        raise UserError(f"The {split} split of {sheet.name} has no rows.")
    return filled(table.filter(kept), features, metadata).filter(wanted)


def chunks_of(table: pa.Table, size: int) -> Iterator[tuple[int, pa.Table]]:
    """Each with its first row. Copies, since a slice would take the whole table along to another process."""
    for start in range(0, len(table), size):
        yield start, table.take(np.arange(start, min(start + size, len(table))))


def _read(
    config: Config, sources: Sources, seed: int, metadata: Metadata | None, note: Callable[[str], None]
) -> tuple[pa.Table, np.ndarray, dict[str, dict[str, Any]]]:
    """The rows that are kept, the split of each, and how each feature's cells are spelled."""
    needed = columns_needed(config)
    sheets = [read_sheet(path, sources.format, needed, sources.header) for path in sources.paths.values()]
    spellings = learn_spellings(sheets, config, metadata, note)
    known = {name: (metadata or {}).get(name, {}) | {"preprocessing": one} for name, one in spellings.items()}
    tables, assigned = [], []
    for role, sheet in zip(sources.paths, sheets, strict=True):
        tables.append(table := feature_columns(sheet, config, config.features, known))
        for feature in config.features:  # The vectors of the other files are to be as long.
            if feature.type == "vector" and len(vectors := table[feature.name].drop_null()):
                known[feature.name]["vector_size"] = len(vectors[0])
        kept = complete_rows(table, config.features)
        if role == "dataset":
            assigned.append(assign(sheet, kept, config.preprocessing.split, seed))
        else:
            assigned.append(np.where(kept, SPLITS.index(role.removesuffix("_set")), -1))
    table, places = pa.concat_tables(tables).combine_chunks(), np.concatenate(assigned)
    if dropped := int((places < 0).sum()):
        lacking = [one for one in config.features if not complete_rows(table, [one]).all()]
        names, advice = (
            " or ".join(repr(one.column) for one in lacking),
            advice_on_missing(sheets, lacking, known),
        )
        cause = f"{dropped:,} of {len(places):,} rows have no cell in {names}"
        if not (places == 0).any():
            raise UserError(f"No row is left to train on: {cause}.{advice}")
        note(f"{cause}, and are left out.{advice}")
        table, places = table.filter(places >= 0), places[places >= 0]
    return table, places, spellings


def _settings(feature: Any, table: pa.Table, given: dict[str, Any]) -> dict[str, Any]:
    earlier = given.get("preprocessing") or {}
    same = earlier.get("missing_value_strategy") == feature.preprocessing.missing_value_strategy
    learnt = same and earlier["missing_value_strategy"] in ("fill_with_mean", "fill_with_mode")
    value = earlier.get("computed_fill_value") if learnt else None
    value = fill_value(feature, table[feature.name]) if value is None else value
    return feature.preprocessing.model_dump(mode="json") | {"computed_fill_value": value}


def _encode_chunk(config: Config, metadata: Metadata, chunk: tuple[int, pa.Table]) -> Rows:
    return encode(config, metadata, *chunk)
