"""Write a config for a table, by inferring each column's type from its cells."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.errors import UserError
from rayapp.tabular.config.features import COMBINED, FEATURE_TYPES, UNTRAINABLE_TYPES
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.data.cells import BINARY_WORDS, AmbiguousNumber, parse_numbers, without_placeholders
from rayapp.tabular.data.dates import date_formats, is_plain_number
from rayapp.tabular.data.sheet import HEADER_ADVICE, Sheet

_MEDIA = {
    "image": (".png", ".jpg", ".jpeg", ".tiff", ".tif", ".bmp", ".gif"),
    "audio": (".wav", ".amb", ".mp3", ".ogg", ".vorbis", ".flac", ".opus", ".sphere"),
}
_FEWEST_WORDS = 5
_SHORT = f"its texts average under {_FEWEST_WORDS} words"
# The square of a larger error's gradient may overflow float32.
_LARGEST_RAW_TARGET = 1e12
_RESERVED_NAMES = (COMBINED, "__row__")

Feature = dict[str, Any]
Warn = Callable[[str], None]


def infer_config(sheet: Sheet, target_names: list[str], header_given: bool, warn: Warn) -> dict[str, Any]:
    columns = [name for name in sheet.cells if name]  # pandas writes its index under no name.
    for target in target_names:
        sheet.column(target)
    targets = set(map(sheet.find, target_names))
    if not (targets or header_given):
        _require_header(sheet, columns)
    inputs, outputs, left_out = [], [], []
    for place, name in enumerate(columns):
        feature: Feature = {"name": name, "type": type_of(sheet, name)}
        if name in targets:
            outputs.append(_as_output(sheet, feature, warn))
        elif reason := _why_left_out(sheet, name, feature["type"], place, len(columns)):
            left_out.append((feature, reason))
        else:
            inputs.append(_as_input(sheet, feature, warn))
    has_inputs = any(one.get("active", True) for one in inputs)
    for feature, reason in left_out:
        if reason == _SHORT and not has_inputs:
            inputs.append(feature)
        else:
            warn(f"{feature['name']!r} is left out: {reason}.")
    for feature in inputs + outputs:
        if (name := feature["name"]) in _RESERVED_NAMES:
            numbered = (f"{name}_{number}" for number in itertools.count(1))
            feature.update(name=next(one for one in numbered if one not in columns), column=name)
    config = {"input_features": inputs, "output_features": outputs}
    if not targets:
        warn("There is no --target. Move a feature to output_features before training.")
    elif not any(one.get("active", True) for one in inputs):
        raise UserError(f"{sheet.name} has no column that a model could take as its input.")
    else:
        read_config(config)
    return config


def type_of(sheet: Sheet, name: str) -> str:
    if name in sheet.dates:
        return "date"
    cells = sheet.column(name)
    numbers = _as_numbers(sheet, name)
    distinct = (cells if numbers is None else numbers).drop_null().unique()
    if len(distinct) <= 1:
        return "category"
    spellings = cells.drop_null().unique().to_pylist()
    if len(distinct) == 2 and not cells.null_count and all(one.lower() in BINARY_WORDS for one in spellings):
        return "binary"
    first = [cell.lower() for cell in cells[:10].drop_null().to_pylist()]
    for kind, endings in _MEDIA.items():
        if sum(cell.endswith(endings) for cell in first) >= 3:
            return kind
    if numbers is None and _date_formats(cells):
        return "date"
    if len(distinct) < len(cells) / 2 and (numbers is None or _are_consecutive(distinct.to_numpy())):
        return "category"
    return "text" if numbers is None else "number"


def _require_header(sheet: Sheet, columns: list[str]) -> None:
    numbers = [name for name in columns if re.fullmatch(r"-?[\d.,]+", name)]
    if numbers and columns != list(map(str, range(len(columns)))):
        raise UserError(
            f"{sheet.name} has a column named {numbers[0]}, so its first line looks like data. "
            f"{HEADER_ADVICE} If that line does name them, give a --target."
        )


def _as_input(sheet: Sheet, feature: Feature, warn: Warn) -> Feature:
    name, kind = feature["name"], feature["type"]
    if kind in UNTRAINABLE_TYPES:
        warn(f"{name!r} is left out, with `active: false`: training on the type {kind} is not supported.")
        return feature | {"active": False}
    if kind == "date" and len(forms := _date_formats(sheet.column(name))) > 1:
        warn(
            f"The dates in {name!r} are read as {forms[0]!r}, but {forms[1]!r} fits them too. "
            "If that is right, change its datetime_format."
        )
        return feature | {"preprocessing": {"datetime_format": forms[0]}}
    return feature


def _as_output(sheet: Sheet, feature: Feature, warn: Warn) -> Feature:
    name, kind = feature["name"], feature["type"]
    cells = sheet.column(name)
    distinct = pc.count_distinct(cells).as_py()
    if pc.count_distinct(sheet.cells[name]).as_py() < 2:
        cause = f"has no two different values in {sheet.name}"
        raise UserError(f"The target {name!r} {cause}, so there is nothing to learn.")
    if distinct < 2:
        warn(f"{name!r} has two labels only if cells such as NA are not missing, so they are labels.")
        return feature | {"type": "category", "preprocessing": {"missing_values": []}}
    if not (kind in FEATURE_TYPES and FEATURE_TYPES[kind].target):
        feature = feature | {"type": "category" if distinct < len(cells) / 2 else "text"}
        warn(f"The target {name!r} is predicted as {feature['type']}: the type {kind} is no output.")
    numbers = _as_numbers(sheet, name) if kind == "number" else None
    if numbers is not None and pc.max(pc.abs(numbers)).as_py() > _LARGEST_RAW_TARGET:
        return feature | {"preprocessing": {"normalization": "zscore"}}
    return feature


def _date_formats(cells: pa.Array) -> list[str]:
    spellings = without_placeholders(cells).drop_null().unique().to_pylist()
    return date_formats(spellings) if spellings and not is_plain_number(spellings[0]) else []


def _as_numbers(sheet: Sheet, name: str) -> pa.Array | None:
    try:
        return parse_numbers(sheet.column(name), sheet.cell_error(name))
    except AmbiguousNumber:
        raise
    except UserError:
        return None


def _are_consecutive(distinct: np.ndarray) -> bool:
    return bool((distinct % 1 == 0).all() and np.ptp(distinct) == len(distinct) - 1)


def _why_left_out(sheet: Sheet, name: str, kind: str, place: int, columns: int) -> str | None:
    is_label = sheet.has_nulls and kind == "category"
    cells, lower = sheet.column(name, () if is_label else None).drop_null(), name.lower()
    distinct = len(cells.unique())
    if distinct <= 1:
        return "it is constant"
    is_index = place == 0 and kind == "number" and "index" in lower
    if distinct == len(sheet) and (lower.startswith("id") or lower.endswith("id") or is_index):
        return "it numbers the rows"
    if kind != "text" or columns <= 3:
        return None
    mean_words = pc.mean(pc.list_value_length(pc.utf8_split_whitespace(cells))).as_py()
    return _SHORT if mean_words < _FEWEST_WORDS else None
