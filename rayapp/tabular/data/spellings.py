"""How each feature's cells are spelled: what stands for a missing one, and the format of dates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.cells import BINARY_WORDS
from rayapp.tabular.data.columns import Metadata, columns_of, setting_of
from rayapp.tabular.data.dates import format_of
from rayapp.tabular.data.sheet import MISSING, Sheet

_KEEP = "set its preprocessing.missing_values to []"


def learn_spellings(
    sheets: Sequence[Sheet], config: Config, given: Metadata | None, note: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """Keys of each feature's `preprocessing`. They are saved with the model, so that it predicts as it trained."""
    learnt = {}
    for feature in config.features:
        missing = setting_of(feature, given or {}, "missing_values")
        if missing is None and given is None and (labels := _labels(sheets, config, feature)):
            missing = [one for one in MISSING if one not in labels]
            note(
                f"In the column {feature.column!r}, {_quoted(labels)} is not taken for a missing cell, since "
                "the file has nulls of its own. If it is one, list it in preprocessing.missing_values."
            )
        learnt[feature.name] = {"missing_values": missing}
        if feature.type == "date":
            columns = [
                (one.column(feature.column, missing), functools.partial(_fault, one, feature.column))
                for one in sheets
            ]
            form = setting_of(feature, given or {}, "datetime_format") or format_of(columns)
            learnt[feature.name]["datetime_format"] = form
    return learnt


def advice_on_missing(sheets: Sequence[Sheet], features: Sequence[Any], metadata: Metadata) -> str:
    """For features that lose rows because of cells such as NA, which may be labels."""
    advice = ""
    for feature in features:
        if feature.type not in ("number", "vector", "date") and feature.preprocessing.missing_values is None:
            missing = setting_of(feature, metadata, "missing_values")
            found = spelled_as_missing([sheet.column(feature.column, ()) for sheet in sheets])
            if taken := [one for one in found if missing is None or one in missing]:
                advice += (
                    f" In {feature.column!r}, {_quoted(taken)} counts as missing. If it is a label, {_KEEP}."
                )
    return advice


def spelled_as_missing(columns: Sequence[pa.Array]) -> list[str]:
    words = pa.array(MISSING, pa.large_string())
    found = {word for cells in columns for word in cells.filter(pc.is_in(cells, words)).unique().to_pylist()}
    return [word for word in MISSING if word in found]


def _labels(sheets: Sequence[Sheet], config: Config, feature: Any) -> list[str]:
    """The cells such as NA that were written as text into a format that has nulls."""
    if feature.type in ("number", "vector", "date"):
        return []
    names = columns_of(config, feature)
    labels = spelled_as_missing([one.column(name, ()) for one in sheets if one.has_nulls for name in names])
    if labels and feature.type == "binary":  # Beside yes and no, it is no third value.
        others = {
            cell for one in sheets for cell in one.column(feature.column).drop_null().unique().to_pylist()
        }
        return labels if len(labels) == len(others) == 1 and others.pop().lower() not in BINARY_WORDS else []
    return labels


def _fault(sheet: Sheet, column: str, row: int, cause: str) -> Any:
    return sheet.fault(row, column, cause)


def _quoted(words: list[str]) -> str:
    return " or ".join(map(repr, words))
