"""Parses a sheet into one column for each feature, and finds and fills its missing cells."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayapp.errors import UserError
from rayapp.tabular.config.features import NUMERIC_TYPES
from rayapp.tabular.config.schema import Config, LlmConfig
from rayapp.tabular.data.cells import BINARY_WORDS, first_false, label_for, parse_numbers, parse_vectors
from rayapp.tabular.data.dates import infer_format, parse_dates
from rayapp.tabular.data.sheet import MISSING, Sheet, sheet_of

Metadata = dict[str, dict[str, Any]]
"""What was learnt about each feature from the training data: training_set_metadata.json."""


def columns_needed(config: Config) -> list[str]:
    named = [getattr(config.preprocessing.split, "column", None), *(name for _, name in _template(config))]
    return [*(feature.column for feature in config.features), *filter(None, named)]


def infer_spellings(
    sheets: Sequence[Sheet], config: Config, given: Metadata | None, note: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """Infer each feature's words for a missing cell, and its format of dates. They are saved with the model."""
    inferred = {}
    for feature in config.features:
        missing = _setting(feature, given or {}, "missing_values")
        undecided = missing is None and given is None and feature.type not in NUMERIC_TYPES
        if undecided and (labels := _missing_words_used_as_labels(sheets, config, feature)):
            missing = [one for one in MISSING if one not in labels]
            note(
                f"In the column {feature.column!r}, {_quoted(labels)} is not taken for a missing cell, since "
                "the file has nulls of its own. If it is one, list it in preprocessing.missing_values."
            )
        inferred[feature.name] = {"missing_values": missing}
        if feature.type == "date":
            dates = [(one.column(feature.column, missing), one.cell_error(feature.column)) for one in sheets]
            form = _setting(feature, given or {}, "datetime_format") or infer_format(dates)
            inferred[feature.name]["datetime_format"] = form
    return inferred


def advice_on_missing(sheets: Sequence[Sheet], features: Sequence[Any], metadata: Metadata) -> str:
    """Advice for features that lose rows because of cells such as NA, which may be labels."""
    advice = ""
    for feature in features:
        if feature.type not in NUMERIC_TYPES and feature.preprocessing.missing_values is None:
            missing = _setting(feature, metadata, "missing_values")
            found = _missing_words_in([sheet.column(feature.column, ()) for sheet in sheets])
            if taken := [one for one in found if missing is None or one in missing]:
                advice += f" In {feature.column!r}, {_quoted(taken)} counts as missing. "
                advice += "If it is a label, set its preprocessing.missing_values to []."
    return advice


def feature_columns(sheet: Sheet, config: Config, features: Sequence[Any], metadata: Metadata) -> pa.Table:
    """One column for each feature. Numbers, vectors and dates are parsed, and all else stays text."""
    columns = {}
    for feature in features:
        if feature is config.input_features[0] and _template(config):
            columns[feature.name] = _prompts(sheet, config, _setting(feature, metadata, "missing_values"))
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


def _setting(feature: Any, metadata: Metadata, key: str) -> Any:
    """A key of the feature's `preprocessing`: from the config, or else as inferred from the training data."""
    own = getattr(feature.preprocessing, key)
    return (metadata.get(feature.name, {}).get("preprocessing") or {}).get(key) if own is None else own


def _parse_column(sheet: Sheet, feature: Any, metadata: Metadata) -> pa.Array:
    cells = sheet.column(feature.column, _setting(feature, metadata, "missing_values"))
    cell_error = sheet.cell_error(feature.column)
    if feature.type == "vector":
        return parse_vectors(cells, cell_error, metadata.get(feature.name, {}).get("vector_size"))
    if feature.type == "date":
        return parse_dates(cells, cell_error, _setting(feature, metadata, "datetime_format"))
    if feature.type != "number":
        return cells
    numbers = parse_numbers(cells, cell_error)
    is_log = feature.preprocessing.normalization == "log1p"
    if is_log and (row := first_false(pc.greater(numbers, -1))) is not None:
        raise cell_error(row, f"{cells[row].as_py()} is not above -1, as the normalization log1p needs")
    return numbers


def _missing_words_in(columns: Sequence[pa.Array]) -> list[str]:
    words = pa.array(MISSING, pa.large_string())
    found = {word for cells in columns for word in cells.filter(pc.is_in(cells, words)).unique().to_pylist()}
    return [word for word in MISSING if word in found]


def _missing_words_used_as_labels(sheets: Sequence[Sheet], config: Config, feature: Any) -> list[str]:
    """The cells such as NA that were written as text into a format that has nulls."""
    template = _template(config) if feature is config.input_features[0] else []
    names = [name for _, name in template if name] if template else [feature.column]
    labels = _missing_words_in([one.column(name, ()) for one in sheets if one.has_nulls for name in names])
    if labels and feature.type == "binary":  # Beside yes and no, NA is missing rather than a third value.
        cells = pa.concat_arrays([one.column(feature.column) for one in sheets])
        others = cells.drop_null().unique().to_pylist()
        return labels if len(labels) == len(others) == 1 and others[0].lower() not in BINARY_WORDS else []
    return labels


def _quoted(words: list[str]) -> str:
    return " or ".join(map(repr, words))


def _template(config: Config) -> list[tuple[str, str | None]]:
    """An llm's prompt as pairs: literal text, and the column that follows it, if any."""
    if not (isinstance(config, LlmConfig) and (config.prompt.template or config.prompt.task)):
        return []
    try:
        parts = list(string.Formatter().parse(config.prompt.template or "{__task__}\n\n{__sample__}\n"))
    except ValueError as error:
        raise UserError(f"prompt.template: {error}. Write a literal brace twice.") from None
    pairs = []
    for text, field, form, conversion in parts:
        if form or conversion or field in ("", "__context__"):
            raise UserError(
                f"prompt.template: the placeholder that begins {{{field} is not supported. "
                "A placeholder is a column's name alone, and a literal brace is written twice."
            )
        if field != "__task__":
            pairs.append((text, config.input_features[0].column if field == "__sample__" else field))
        elif config.prompt.task is None:
            raise UserError("prompt.template has {__task__}, but there is no prompt.task.")
        else:
            pairs.append((text + config.prompt.task, None))
    return pairs


def _prompts(sheet: Sheet, config: Config, missing: list[str] | None) -> pa.Array:
    """Fill in the template for each row. Cells are joined and never formatted, so their braces stay text."""
    parts = [pa.repeat(pa.scalar("", pa.large_string()), len(sheet))]
    for text, name in _template(config):
        parts.append(pa.scalar(text, pa.large_string()))
        parts += [sheet.column(name, missing).fill_null("")] if name else []
    return pc.binary_join_element_wise(*parts, pa.scalar("", pa.large_string()))
