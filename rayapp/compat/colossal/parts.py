"""One output part: its rows as JSONL, and as a folder that `datasets.load_from_disk` opens."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp import storage
from rayapp.data.examples.batches import read_examples
from rayapp.data.examples.records import TokenSequence
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer

_UNTRAINED = -100
_ROWS_AT_ONCE = 1000
_DATA_FILE = "data-00000-of-00001.arrow"
_IDS, _TEXT, _TEXTS = pa.list_(pa.int64()), pa.string(), pa.list_(pa.string())
_DESCRIBED = {"inputs_decode": _TEXT, "seq_length": pa.int64(), "seq_category": _TEXT}
_SIDE = {"input_ids": _IDS, "loss_mask": _IDS, "label_decode": _TEXTS}
_COLUMNS = {
    "sft": {"input_ids": _IDS, "labels": _IDS, "labels_decode": _TEXTS, **_DESCRIBED},
    "prompt": {"input_ids": _IDS, **_DESCRIBED},
    "preference": {f"{side}_{name}": kind for side in ("chosen", "rejected") for name, kind in _SIDE.items()},
    "kto": {
        "prompt": _IDS,
        "completion": _IDS,
        "label": pa.bool_(),
        "input_id_decode": _TEXT,
        "completion_decode": _TEXT,
    },
}

Decode = Callable[[list[int]], str]


class Part(NamedTuple):
    number: int
    kind: str
    max_length: int
    entries: np.ndarray
    shard_names: list[str]
    tokenizer: StoredTokenizer
    tokens_folder: str
    jsonl_folder: str
    arrow_folder: str
    answer_types: frozenset[Any] = frozenset()
    """The Arrow types of `gt_answer` in all parts, with None for a value that has none."""

    def examples(self) -> Iterator[Iterator[tuple[list[TokenSequence], dict[str, Any]]]]:
        for start in range(0, len(self.entries), _ROWS_AT_ONCE):
            yield read_examples(
                self.entries[start : start + _ROWS_AT_ONCE], self.shard_names, self.tokens_folder
            )


def answer_types(part: Part) -> set[Any]:
    answers = (metadata["record"].get("gt_answer") for some in part.examples() for _, metadata in some)
    return {_arrow_type(answer) for answer in answers if answer is not None}


def write_part(part: Part) -> int:
    """Returns how many of its rows were cut."""
    name, decode, cut = f"part-{part.number:05d}", reference(part.tokenizer, part.tokens_folder).decode, 0
    shared_type = next(iter(part.answer_types)) if len(part.answer_types) == 1 else None
    schema = pa.schema(
        _COLUMNS[part.kind] | ({"gt_answer": shared_type or _TEXT} if part.answer_types else {})
    )
    folder = storage.join(part.arrow_folder, name)
    with (
        storage.atomic_writer(storage.join(part.jsonl_folder, f"{name}.jsonl")) as jsonl,
        storage.atomic_writer(storage.join(folder, _DATA_FILE)) as file,
        pa.ipc.new_stream(file, schema) as arrow,
    ):
        for some in part.examples():
            rows = []
            for sides, metadata in some:
                cut += len(sides[0]) > part.max_length
                row = _row(part.kind, [_fitted(side, part.max_length) for side in sides], metadata, decode)
                if part.answer_types:
                    answer = metadata["record"].get("gt_answer")
                    as_it_is = shared_type or isinstance(answer, str | None)
                    row["gt_answer"] = answer if as_it_is else json.dumps(answer, ensure_ascii=False)
                rows.append(row)
            jsonl.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
            arrow.write_batch(pa.RecordBatch.from_pylist(rows, schema))
    state: dict[str, Any] = {
        "_data_files": [{"filename": _DATA_FILE}],
        "_fingerprint": storage.digest(
            part.kind, part.max_length, part.shard_names, part.entries.tobytes().hex()
        )[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    storage.write_json(storage.join(folder, "state.json"), state, indent=2)
    storage.write_json(storage.join(folder, "dataset_info.json"), {"description": ""}, indent=2)
    return cut


def _row(kind: str, sides: list[TokenSequence], metadata: dict[str, Any], decode: Decode) -> dict[str, Any]:
    def replies(side: TokenSequence) -> list[str]:
        return [decode(ids) for ids, trained in side.runs() if trained]

    if kind == "preference":
        values = [
            value
            for side in sides
            for value in (side.ids.tolist(), side.trained.astype(int).tolist(), replies(side))
        ]
        return dict(zip(_COLUMNS[kind], values, strict=True))
    (side,) = sides
    ids = side.ids.tolist()
    if kind == "kto":
        prompt, completion = ids[: side.prompt_length], ids[side.prompt_length :]
        return dict(
            zip(
                _COLUMNS[kind],
                (prompt, completion, metadata["label"], decode(ids), decode(completion)),
                strict=True,
            )
        )
    row: dict[str, Any] = {"input_ids": ids}
    if kind == "sft":
        labels = np.where(side.trained, side.ids.astype(np.int64), _UNTRAINED).tolist()
        row |= {"labels": labels, "labels_decode": replies(side)}
    category = metadata.get("record", metadata).get("category")
    return row | {"inputs_decode": decode(ids), "seq_length": len(ids), "seq_category": str(category)}


def _fitted(side: TokenSequence, max_length: int) -> TokenSequence:
    """Whole exchanges while they fit. Only a first reply is cut."""
    if len(side) <= max_length:
        return side
    ends = np.flatnonzero(side.trained[:max_length] & ~side.trained[1 : max_length + 1]) + 1
    return side.until(ends[-1] if len(ends) else max_length)


def _arrow_type(value: Any) -> Any:
    try:
        scalar = pa.scalar(value)
    except (pa.ArrowException, OverflowError):
        return None
    return scalar.type if scalar.as_py() == value else None  # Arrow pads objects that differ in their keys.
