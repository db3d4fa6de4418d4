"""Writes one output part: its rows as JSONL, and as a folder that `datasets.load_from_disk` opens."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp import storage
from rayapp.compat.colossal.formats import FORMATS, Metadata
from rayapp.data.order.example_batches import read_examples
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer

_CHUNK_ROWS = 1000
_DATA_FILE = "data-00000-of-00001.arrow"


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
    """Returns how many of its rows were cut."""
    name, format, cut = f"part-{part.number:05d}", FORMATS[part.type], 0
    folder, decode = (
        storage.join(part.arrow_folder, name),
        reference(part.tokenizer, part.tokens_folder).decode,
    )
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
