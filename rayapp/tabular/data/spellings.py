"""Infers how each feature's cells are spelled: which words mean a missing cell, and the format of dates."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayapp.tabular.config.features import NUMERIC_TYPES
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.cells import BINARY_WORDS
from rayapp.tabular.data.columns import Metadata, preprocessing_setting, source_columns
from rayapp.tabular.data.dates import infer_format
from rayapp.tabular.data.sheet import MISSING, Sheet


def infer_spellings(
    sheets: Sequence[Sheet], config: Config, given: Metadata | None, note: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """The inferred `preprocessing` keys of each feature. They are saved with the model, for prediction."""
    inferred = {}
    for feature in config.features:
        missing = preprocessing_setting(feature, given or {}, "missing_values")
        if (
            missing is None
            and given is None
            and (labels := _missing_words_used_as_labels(sheets, config, feature))
        ):
            missing = [one for one in MISSING if one not in labels]
            note(
                f"In the column {feature.column!r}, {_quoted(labels)} is not taken for a missing cell, since "
                "the file has nulls of its own. If it is one, list it in preprocessing.missing_values."
            )
        inferred[feature.name] = {"missing_values": missing}
        if feature.type == "date":
            columns = [
                (one.column(feature.column, missing), one.cell_error(feature.column)) for one in sheets
            ]
            form = preprocessing_setting(feature, given or {}, "datetime_format") or infer_format(columns)
            inferred[feature.name]["datetime_format"] = form
    return inferred


def advice_on_missing(sheets: Sequence[Sheet], features: Sequence[Any], metadata: Metadata) -> str:
    """Advice for features that lose rows because of cells such as NA, which may be labels."""
    advice = ""
    for feature in features:
        if feature.type not in NUMERIC_TYPES and feature.preprocessing.missing_values is None:
            missing = preprocessing_setting(feature, metadata, "missing_values")
            found = _missing_words_in([sheet.column(feature.column, ()) for sheet in sheets])
            if taken := [one for one in found if missing is None or one in missing]:
                advice += f" In {feature.column!r}, {_quoted(taken)} counts as missing. "
                advice += "If it is a label, set its preprocessing.missing_values to []."
    return advice


def _missing_words_in(columns: Sequence[pa.Array]) -> list[str]:
    words = pa.array(MISSING, pa.large_string())
    found = {word for cells in columns for word in cells.filter(pc.is_in(cells, words)).unique().to_pylist()}
    return [word for word in MISSING if word in found]


def _missing_words_used_as_labels(sheets: Sequence[Sheet], config: Config, feature: Any) -> list[str]:
    """The cells such as NA that were written as text into a format that has nulls."""
    if feature.type in NUMERIC_TYPES:
        return []
    names = source_columns(config, feature)
    labels = _missing_words_in([one.column(name, ()) for one in sheets if one.has_nulls for name in names])
    if labels and feature.type == "binary":  # Beside yes and no, NA is missing rather than a third value.
        others = (
            pa.concat_arrays([one.column(feature.column) for one in sheets]).drop_null().unique().to_pylist()
        )
        return labels if len(labels) == len(others) == 1 and others[0].lower() not in BINARY_WORDS else []
    return labels


def _quoted(words: list[str]) -> str:
    return " or ".join(map(repr, words))
