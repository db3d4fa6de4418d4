"""The columns of each `--type`, and writing a part of the rows as JSONL and for `datasets.load_from_disk`."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp import storage
from rayapp.data.order.example_batches import read_examples
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer

_IGNORE_INDEX = -100
_IDS, _TEXT, _TEXTS = pa.list_(pa.int64()), pa.string(), pa.list_(pa.string())
_DESCRIPTION = {"inputs_decode": _TEXT, "seq_length": pa.int64(), "seq_category": _TEXT}
_SIDE = {"input_ids": _IDS, "loss_mask": _IDS, "label_decode": _TEXTS}
_QUESTION = {"from": "user", "content": "Which three colours does a painter mix all the others from?"}
_GOOD = {"from": "assistant", "content": "Red, yellow and blue."}
_BAD = {"from": "assistant", "content": "Look it up yourself."}

Decode = Callable[[list[int]], str]
Metadata = dict[str, Any]
_CHUNK_ROWS = 1000
_DATA_FILE = "data-00000-of-00001.arrow"


class Format(NamedTuple):
    objective: str
    columns: dict[str, pa.DataType]
    cells: Callable[..., list[Any]]
    """Makes a row's values, in the order of the columns, from `decode`, the metadata and the sequences."""
    tokens_needed: Callable[[np.ndarray], np.ndarray]
    """For a table of examples, the smallest `--max_length` at which each is kept."""
    dummy_record: dict[str, Any]


def _replies(decode: Decode, sequence: TokenSequence) -> list[str]:
    return [decode(ids) for ids, trained in sequence.runs() if trained]


def _prompt(decode: Decode, metadata: Metadata, sequence: TokenSequence) -> list[Any]:
    ids = sequence.ids.tolist()
    return [ids, decode(ids), len(ids), str(metadata.get("record", metadata).get("category"))]


def _sft(decode: Decode, metadata: Metadata, sequence: TokenSequence) -> list[Any]:
    ids, *description = _prompt(decode, metadata, sequence)
    labels = np.where(sequence.trained, sequence.ids.astype(np.int64), _IGNORE_INDEX).tolist()
    return [ids, labels, _replies(decode, sequence), *description]


def _preference(decode: Decode, _: Metadata, *sides: TokenSequence) -> list[Any]:
    by_side = ((one.ids.tolist(), one.trained.astype(int).tolist(), _replies(decode, one)) for one in sides)
    return [cell for cells in by_side for cell in cells]


def _kto(decode: Decode, metadata: Metadata, sequence: TokenSequence) -> list[Any]:
    ids, cut = sequence.ids.tolist(), sequence.prompt_length
    return [ids[:cut], ids[cut:], metadata["label"], decode(ids), decode(ids[cut:])]


FORMATS = {
    "sft": Format(
        "sft",
        {"input_ids": _IDS, "labels": _IDS, "labels_decode": _TEXTS, **_DESCRIPTION},
        _sft,
        lambda table: table["needs"],
        {"messages": [_QUESTION, _GOOD]},
    ),
    "prompt": Format(
        "grpo",
        {"input_ids": _IDS, **_DESCRIPTION},
        _prompt,
        lambda table: table["first"],
        {"messages": [_QUESTION]},
    ),
    "preference": Format(
        "dpo",
        {f"{side}_{name}": kind for side in ("chosen", "rejected") for name, kind in _SIDE.items()},
        _preference,
        lambda table: np.maximum(table["first"], table["second"]),
        {"context": [_QUESTION], "chosen": [_GOOD], "rejected": [_BAD]},
    ),
    "kto": Format(
        "kto",
        {
            "prompt": _IDS,
            "completion": _IDS,
            "label": pa.bool_(),
            "input_id_decode": _TEXT,
            "completion_decode": _TEXT,
        },
        _kto,
        lambda table: table["first"] + 1,
        {"prompt": [_QUESTION], "completion": _GOOD, "label": True},
    ),
}


class Part(NamedTuple):
    number: int
    type: str
    max_length: int
    entries: np.ndarray
    shard_names: list[str]
    tokenizer: StoredTokenizer
    tokens_folder: str
    jsonl_folder: str
    arrow_folder: str
    answer_types: frozenset[pa.DataType | None] = frozenset()
    """The Arrow types of `gt_answer` in all parts, with None for a value that has none."""

    def chunks(self) -> Iterator[Iterator[tuple[list[TokenSequence], Metadata]]]:
        for start in range(0, len(self.entries), _CHUNK_ROWS):
            entries = self.entries[start : start + _CHUNK_ROWS]
            yield read_examples(entries, self.shard_names, self.tokens_folder)


def answer_types(part: Part) -> set[pa.DataType | None]:
    answers = (metadata["record"].get("gt_answer") for chunk in part.chunks() for _, metadata in chunk)
    return {_arrow_type(answer) for answer in answers if answer is not None}


def write_part(part: Part) -> int:
    """Writes one part in both forms, and returns how many of its rows were cut."""
    name, format, cut = f"part-{part.number:05d}", FORMATS[part.type], 0
    folder = storage.join(part.arrow_folder, name)
    decode = reference(part.tokenizer, part.tokens_folder).decode
    shared_type = next(iter(part.answer_types)) if len(part.answer_types) == 1 else None
    answer_column = {"gt_answer": shared_type or pa.string()} if part.answer_types else {}
    schema = pa.schema(format.columns | answer_column)
    with (
        storage.atomic_writer(storage.join(part.jsonl_folder, f"{name}.jsonl")) as jsonl,
        storage.atomic_writer(storage.join(folder, _DATA_FILE)) as file,
        pa.ipc.new_stream(file, schema) as arrow,
    ):
        for chunk in part.chunks():
            rows = []
            for sequences, metadata in chunk:
                cut += len(sequences[0]) > part.max_length
                sequences = [_truncated(one, part.max_length) for one in sequences]
                cells = format.cells(decode, metadata, *sequences)
                if part.answer_types:
                    answer = metadata["record"].get("gt_answer")
                    as_it_is = shared_type or isinstance(answer, str | None)
                    cells.append(answer if as_it_is else json.dumps(answer, ensure_ascii=False))
                rows.append(dict(zip(schema.names, cells, strict=True)))
            jsonl.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
            arrow.write_batch(pa.RecordBatch.from_pylist(rows, schema))
    fingerprint = storage.digest(part.type, part.max_length, part.shard_names, part.entries.tobytes().hex())
    state: dict[str, Any] = {
        "_data_files": [{"filename": _DATA_FILE}],
        "_fingerprint": fingerprint[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    storage.write_json(storage.join(folder, "state.json"), state, indent=2)
    storage.write_json(storage.join(folder, "dataset_info.json"), {"description": ""}, indent=2)
    return cut


def _truncated(sequence: TokenSequence, max_length: int) -> TokenSequence:
    """Keeps whole exchanges while they fit. Only a first reply is ever cut."""
    if len(sequence) <= max_length:
        return sequence
    ends = np.flatnonzero(sequence.trained[:max_length] & ~sequence.trained[1 : max_length + 1]) + 1
    return sequence.until(ends[-1] if len(ends) else max_length)


def _arrow_type(value: Any) -> pa.DataType | None:
    try:
        scalar = pa.scalar(value)
    except (pa.ArrowException, OverflowError):
        return None
    return scalar.type if scalar.as_py() == value else None  # Arrow pads objects that differ in their keys.
