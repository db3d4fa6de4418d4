"""Which files of a folder that `datasets` wrote with `save_to_disk` hold its rows."""

import posixpath
import re
from collections.abc import Collection

from rayapp import storage
from rayapp.errors import UserError

TRAINING_SPLITS = ("train", "training")
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
# `map` and `filter` leave their caches in the folder.
_SIDE_FILE = re.compile(r"(state|dataset_info|dataset_dict)\.json|README\.md|cache-.*\.arrow|tmp\w{8}")


def files_of_rows(paths: list[str], splits: Collection[str]) -> tuple[list[str], list[str]]:
    """Divide the files that a search found into those to read, and those to warn of leaving out.

    The first of `splits` that a DatasetDict has is read. Files outside such folders are all kept.
    """
    found: dict[str, set[str]] = {}
    for path in paths:
        folder, name = posixpath.split(path)
        found.setdefault(folder, set()).add(name)
    saved = sorted(folder for folder, names in found.items() if _is_saved(names))
    rows = {one: _listed(one) if _STATE in found[one] else found[one] - {_INFO} for one in saved}
    for folder in [folder for folder, names in found.items() if _SPLITS in names]:
        if own := {posixpath.basename(one): one for one in saved if posixpath.dirname(one) == folder}:
            if "train" in splits:
                _require_training_split(folder)
            own.pop(_chosen(folder, list(own), splits))
            rows |= {one: set() for one in (folder, *own.values())}
    read, left_out = [], []
    for path in paths:
        folder, name = posixpath.split(path)
        if folder not in rows or name in rows[folder]:
            read.append(path)
        elif not _SIDE_FILE.fullmatch(name):
            left_out.append(path)
    return read, left_out


def _is_saved(names: set[str]) -> bool:
    descriptions = len({_STATE, _INFO} & names)
    return descriptions == 2 or (descriptions == 1 and any(name.endswith(".arrow") for name in names))


def _listed(folder: str) -> set[str]:
    path = posixpath.join(folder, _STATE)
    state = storage.read_json(path)
    try:
        names = {str(one["filename"]) for one in state["_data_files"]}
    except (KeyError, TypeError):
        raise UserError(f"{path} does not list a data set's files. Save the data set again.") from None
    if state.get("_indices_data_files"):
        raise UserError(
            f"{folder} was saved by an early version of `datasets`, with a selection of its rows. "
            "Load it there, and save it again."
        )
    for name in sorted(names):
        if not storage.exists(posixpath.join(folder, name)):
            raise UserError(f"{path} lists {name}, which is missing. Copy or save the data set again.")
    return names


def _require_training_split(folder: str) -> None:
    content = storage.read_json(path := posixpath.join(folder, _SPLITS))
    listed = content.get("splits") if isinstance(content, dict) else None
    if isinstance(listed, list) and "train" in listed and not storage.exists(posixpath.join(folder, "train")):
        raise UserError(f"{path} lists train, which is missing. Copy or save the data set again.")


def _chosen(folder: str, present: list[str], wanted: Collection[str]) -> str:
    if name := next((name for name in wanted if name in present), None):
        return name
    held_out = "train" in wanted and present[0].startswith(VALIDATION_SPLITS)
    if len(present) == 1 and not held_out:
        return present[0]
    raise UserError(
        f"{folder} is a DatasetDict with the splits {', '.join(present)}. "
        f"Name the folder of the one to read, such as {posixpath.join(folder, present[-1])}."
    )
