"""`init_config`: the type of each column, from its cells."""

import re
from argparse import Namespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayapp.compat.ludwig import settings
from rayapp.compat.ludwig.voice import Voice
from rayapp.data.tables.cells import BINARY_WORDS, AmbiguousNumber, numbers_of, readings_as_dates
from rayapp.data.tables.sheet import HEADER_ADVICE, Sheet, read_sheet
from rayapp.errors import UserError
from rayapp.recipe.loading import dump_yaml

_MEDIA = {
    "image": (".png", ".jpg", ".jpeg", ".tiff", ".tif", ".bmp", ".gif"),
    "audio": (".wav", ".amb", ".mp3", ".ogg", ".vorbis", ".flac", ".opus", ".sphere"),
}
_FEWEST_WORDS = 5


def init_config(options: Namespace, voice: Voice) -> None:
    sheet = read_sheet(options.dataset, options.data_format)
    columns = [name for name in sheet.cells if name]  # pandas writes its index under no name.
    for target in options.target:
        sheet.column(target)
    targets = set(map(sheet.find, options.target))
    if (
        not targets
        and (numbers := [name for name in columns if re.fullmatch(r"-?[\d.,]+", name)])
        and columns != list(map(str, range(len(columns))))
    ):
        raise UserError(
            f"{sheet.name} has a column named {numbers[0]}, so its first line looks like data. "
            f"{HEADER_ADVICE} If it does, give a --target."
        )
    config: dict[str, list[dict[str, str]]] = {"input_features": [], "output_features": []}
    for place, name in enumerate(columns):
        feature = {"name": name, "type": type_of(sheet, name)}
        if name in targets:
            config["output_features"].append(feature)
        elif reason := _why_left_out(sheet, name, feature["type"], place, len(columns)):
            voice.warn(f"{name!r} is left out: {reason}.")
        else:
            config["input_features"].append(feature)
    settings.write_yaml(dump_yaml(config), options.output)


def type_of(sheet: Sheet, name: str) -> str:
    cells = sheet.cells[name]
    numbers = _as_numbers(sheet, name)
    distinct = (cells if numbers is None else numbers).drop_null().unique()
    if name in sheet.dates:
        return "date"
    if len(distinct) <= 1:
        return "category"
    spellings = cells.drop_null().unique().to_pylist()
    if len(distinct) == 2 and not cells.null_count and all(one.lower() in BINARY_WORDS for one in spellings):
        return "binary"
    first = [cell.lower() for cell in cells[:10].drop_null().to_pylist()]
    for kind, endings in _MEDIA.items():
        if sum(cell.endswith(endings) for cell in first) >= 3:
            return kind
    if numbers is None and readings_as_dates(spellings):
        return "date"
    if len(distinct) < len(cells) / 2 and (numbers is None or _is_unbroken_run(distinct.to_numpy())):
        return "category"
    return "text" if numbers is None else "number"


def _as_numbers(sheet: Sheet, name: str) -> pa.Array | None:
    try:
        return numbers_of(sheet.cells[name], lambda row, cause: sheet.fault(row, name, cause))
    except AmbiguousNumber:
        raise
    except UserError:
        return None


def _is_unbroken_run(distinct: np.ndarray) -> bool:
    return bool((distinct % 1 == 0).all() and np.ptp(distinct) == len(distinct) - 1)


def _why_left_out(sheet: Sheet, name: str, kind: str, place: int, columns: int) -> str | None:
    cells, lower = sheet.cells[name].drop_null(), name.lower()
    distinct = len(cells.unique())
    if distinct <= 1:
        return "it is constant"
    is_index = place == 0 and kind == "number" and "index" in lower
    if distinct == len(sheet) and (lower.startswith("id") or lower.endswith("id") or is_index):
        return "it numbers the rows"
    if (
        kind == "text"
        and columns > 3
        and pc.mean(pc.list_value_length(pc.utf8_split_whitespace(cells))).as_py() < _FEWEST_WORDS
    ):
        return f"its texts average under {_FEWEST_WORDS} words"
    return None
