"""Parses a sheet into one column for each feature, and fills its missing cells."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayapp.errors import UserError
from rayapp.tabular.config.schema import Config, LlmConfig
from rayapp.tabular.data.cells import FALSE_WORDS, TRUE_WORDS, first_false, parse_numbers, parse_vectors
from rayapp.tabular.data.dates import parse_dates
from rayapp.tabular.data.sheet import Sheet, sheet_of, text_of

Metadata = dict[str, dict[str, Any]]
"""What was learnt about each feature from the training data: training_set_metadata.json."""


def columns_needed(config: Config) -> list[str]:
    named = [getattr(config.preprocessing.split, "column", None), *(field for _, field in _template(config))]
    return [*(feature.column for feature in config.features), *filter(None, named)]


def source_columns(config: Config, feature: Any) -> list[str]:
    """The columns that a feature reads: its own, or those that the prompt template names."""
    if feature is not config.input_features[0] or not _template(config):
        return [feature.column]
    fields = (field for _, field in _template(config) if field and field != "__task__")
    return [feature.column if field == "__sample__" else field for field in fields]


def preprocessing_setting(feature: Any, metadata: Metadata, key: str) -> Any:
    """A key of the feature's `preprocessing`: from the config, or else as inferred from the training data."""
    own = getattr(feature.preprocessing, key)
    return (metadata.get(feature.name, {}).get("preprocessing") or {}).get(key) if own is None else own


def feature_columns(sheet: Sheet, config: Config, features: Sequence[Any], metadata: Metadata) -> pa.Table:
    """One column for each feature. Numbers, vectors and dates are parsed, and all else stays text."""
    columns = {}
    for feature in features:
        if feature is config.input_features[0] and _template(config):
            missing = preprocessing_setting(feature, metadata, "missing_values")
            columns[feature.name] = _prompts(sheet, config, missing)
        else:
            columns[feature.name] = _parse_column(sheet, feature, metadata)
    return pa.table(columns)


def complete_rows(table: pa.Table, features: Sequence[Any]) -> Any:
    """A flag for each row that `drop_row` keeps."""
    needed = [one.name for one in features if one.preprocessing.missing_value_strategy == "drop_row"]
    flags = (table[name].is_valid() for name in needed if name in table.schema.names)
    return functools.reduce(pc.and_, flags, pa.repeat(True, len(table))).to_numpy(zero_copy_only=False)


def fill_value(feature: Any, column: pa.ChunkedArray) -> Any:
    settings, present = feature.preprocessing, column.drop_null()
    if feature.type == "vector" and not len(present):
        raise UserError(f"The column {feature.column!r} holds no vector.")
    if settings.missing_value_strategy == "fill_with_mean" and len(present):
        return float(present.to_numpy().mean())
    if settings.missing_value_strategy == "fill_with_mode" and len(present) and feature.type != "vector":
        counts = pa.Table.from_struct_array(pc.value_counts(present))
        return counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"][0].as_py()
    if feature.type in ("vector", "date"):
        given = sheet_of(f"{feature.name}'s fill_value", {feature.column: [settings.fill_value]}, 1)
        size = len(present[0]) if feature.type == "vector" else None
        value = _parse_column(given, feature, {feature.name: {"vector_size": size}})[0].as_py()
        return [0.0] * size if size and not value else value
    if settings.missing_value_strategy == "fill_with_false":
        return None
    if feature.type == "number":
        return settings.fill_value
    given = type(settings)().fill_value if settings.fill_value is None else settings.fill_value
    return label_for(given, present.unique().to_pylist() if isinstance(given, bool) else [])


def label_for(value: Any, labels: list[str]) -> str | None:
    """The label that a config's value means. YAML turns an unquoted yes or no into a boolean."""
    words = (TRUE_WORDS if value else FALSE_WORDS) if isinstance(value, bool) else ()
    return next((label for label in labels if label.lower() in words), text_of(value))


def fill_missing(table: pa.Table, features: Sequence[Any], metadata: Metadata) -> pa.Table:
    """Nulls remain only in binary columns (meaning false), in dates, and in targets that were not given."""
    columns = {}
    for feature in features:
        column, strategy = table[feature.name], feature.preprocessing.missing_value_strategy
        if column.null_count and strategy in ("ffill", "bfill"):
            forward, backward = pc.fill_null_forward, pc.fill_null_backward
            column = backward(forward(column)) if strategy == "ffill" else forward(backward(column))
        if column.null_count and not (strategy == "drop_row" and hasattr(feature, "decoder")):
            value = metadata[feature.name]["preprocessing"]["computed_fill_value"]
            column = column if value is None else column.fill_null(pa.scalar(value, column.type))
        columns[feature.name] = column
    return pa.table(columns)


def _parse_column(sheet: Sheet, feature: Any, metadata: Metadata) -> pa.Array:
    cells = sheet.column(feature.column, preprocessing_setting(feature, metadata, "missing_values"))
    cell_error = sheet.cell_error(feature.column)
    if feature.type == "vector":
        return parse_vectors(cells, cell_error, metadata.get(feature.name, {}).get("vector_size"))
    if feature.type == "date":
        return parse_dates(cells, cell_error, preprocessing_setting(feature, metadata, "datetime_format"))
    if feature.type != "number":
        return cells
    numbers = parse_numbers(cells, cell_error)
    is_log = feature.preprocessing.normalization == "log1p"
    if is_log and (row := first_false(pc.greater(numbers, -1))) is not None:
        raise cell_error(row, f"{cells[row].as_py()} is not above -1, as the normalization log1p needs")
    return numbers


def _template(config: Config) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the placeholder after it."""
    if not (isinstance(config, LlmConfig) and (config.prompt.template or config.prompt.task)):
        return []
    try:
        parts = list(string.Formatter().parse(config.prompt.template or "{__task__}\n\n{__sample__}\n"))
    except ValueError as error:
        raise UserError(f"prompt.template: {error}. Write a literal brace twice.") from None
    for _, field, form, conversion in parts:
        if form or conversion or field in ("", "__context__"):
            raise UserError(
                f"prompt.template: the placeholder that begins {{{field} is not supported. "
                "A placeholder is a column's name alone, and a literal brace is written twice."
            )
    return [(text, field) for text, field, _, _ in parts]


def _prompts(sheet: Sheet, config: Any, missing: list[str] | None) -> pa.Array:
    """Fill in the template for each row. Cells are joined and never formatted, so their braces stay text."""
    parts = [pa.repeat(pa.scalar("", pa.large_string()), len(sheet))]
    for text, field in _template(config):
        if field == "__task__" and config.prompt.task is None:
            raise UserError("prompt.template has {__task__}, but there is no prompt.task.")
        parts.append(pa.scalar(text + config.prompt.task if field == "__task__" else text, pa.large_string()))
        if field not in (None, "__task__"):
            name = config.input_features[0].column if field == "__sample__" else field
            parts.append(sheet.column(name, missing).fill_null(""))
    return pc.binary_join_element_wise(*parts, pa.scalar("", pa.large_string()))
