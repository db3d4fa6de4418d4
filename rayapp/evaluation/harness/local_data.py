"""A task's data from a folder, with a file for each split, in place of the hub's."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from rayapp import storage
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.reader import ReadOptions
from rayapp.errors import UserError, brief
from rayapp.evaluation.reading import read_records

_SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")
_TEMPLATE_KEYS = ("doc_to_text", "doc_to_choice", "doc_to_target", "description")
_PART_NUMBER = re.compile(r"[-.]\d")
Splits = dict[str, list[InputFile]]


def find_splits(data: str, task: str, config: dict[str, Any]) -> Splits:
    """Empty if the task has no folder. A split's files are named as `test.jsonl` or `test-00000.parquet` are."""
    if not (root := storage.find(data)):
        raise UserError(f"There is no folder {data}.")
    for folder in (storage.join(root, one) for one in _folder_names(task, config)):
        splits: Splits = {}
        for file in find_files([folder]) if storage.list_names(folder) else ():
            if "/" not in file.inner_path:
                splits.setdefault(_PART_NUMBER.split(file.inner_path)[0].partition(".")[0], []).append(file)
        if splits:
            return splits
    return {}


def _folder_names(task: str, config: dict[str, Any]) -> Iterator[str]:
    yield task
    if path := str(config.get("dataset_path") or "").rpartition("/")[2]:
        if name := config.get("dataset_name"):
            yield f"{path}/{name}"
        if name in (None, "default", "main"):
            yield path


def with_local_data(
    entry: Any, config: dict[str, Any], splits: Splits, has_shots: bool, note: Callable[[str], None]
) -> dict[str, Any]:
    """The keys that make the task read these files."""
    import datasets
    from lm_eval.tasks._yaml_loader import load_yaml

    folder = next(iter(splits.values()))[0].name.rpartition("/")[0]
    if "class" in config or config.get("custom_dataset"):
        raise UserError(
            f"The task {entry.name} gets its data by code of its own, so it cannot read {folder}."
        )
    if (scored := config.get("test_split") or config.get("validation_split")) not in splits:
        raise UserError(
            f"The task {entry.name} is scored on the split {scored}, and {folder} has no {scored}.jsonl."
        )
    keys: dict[str, Any] = {key: None for key in _SPLIT_KEYS if config.get(key) not in splits}
    shots = config.get("fewshot_config") or {}
    if shots.get("split") and shots["split"] not in splits:
        keys["fewshot_config"] = load_yaml(entry.yaml_path)["fewshot_config"] | {"split": None}
    wanted = (
        shots.get("split")
        or config.get("fewshot_split")
        or config.get("training_split")
        or config.get("validation_split")
    )
    if has_shots and wanted and wanted not in splits and not shots.get("samples"):
        note(
            f"Warning: {folder} has no {wanted}.jsonl, so the shots of {entry.name} come from another split."
        )
    words = set(re.findall(r"\w+", " ".join(str(config.get(key, "")) for key in _TEMPLATE_KEYS)))

    def read(**_: Any) -> Any:
        used = [*map(config.get, _SPLIT_KEYS), shots.get("split")]
        return datasets.DatasetDict(
            {name: _dataset(splits[name], words, note) for name in splits if name in used}
        )

    return keys | {"custom_dataset": read, "dataset_kwargs": None}


def _dataset(files: list[InputFile], words: set[str], note: Callable[[str], None]) -> Any:
    """`words` are those of the task's templates."""
    import datasets

    if len(files) > 1 and not all(_PART_NUMBER.search(one.inner_path) for one in files):
        raise UserError(
            f"{files[0].name.rpartition('/')[0]} has {' and '.join(one.inner_path for one in files[:3])} for one "
            "split. Remove any copy, or number the parts, as in test-00000.jsonl."
        )
    records, places = [], []
    for file, line, record in read_records(files, ReadOptions(fields=True)):
        if not isinstance(record, dict):
            raise UserError(f"{file.name}:{line}: a task's record is an object with the data set's columns.")
        records.append(record)
        places.append((file.name, line))
    columns = dict.fromkeys(name for one in records for name in one)
    for name in (one for one in columns if one in words):
        if lacking := [place for place, one in zip(places, records, strict=True) if one.get(name) is None]:
            note(
                f"Warning: {lacking[0][0]}:{lacking[0][1]} has no {name}, which the task then reads as None "
                f"({len(lacking):,} of {len(records):,} records)."
            )
    try:
        return datasets.Dataset.from_dict({name: [one.get(name) for one in records] for name in columns})
    except (TypeError, ValueError) as error:
        raise UserError(f"{files[0].name}: a column's values are not of one type: {brief(error)}.") from None
