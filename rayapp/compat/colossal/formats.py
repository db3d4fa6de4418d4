"""What each `--type` means: its objective, its output columns, and its dummy data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp.data.shards.sequences import TokenSequence

_IGNORE_INDEX = -100
_IDS, _TEXT, _TEXTS = pa.list_(pa.int64()), pa.string(), pa.list_(pa.string())
_DESCRIPTION = {"inputs_decode": _TEXT, "seq_length": pa.int64(), "seq_category": _TEXT}
_SIDE = {"input_ids": _IDS, "loss_mask": _IDS, "label_decode": _TEXTS}
_QUESTION = {"from": "user", "content": "Which three colours does a painter mix all the others from?"}
_GOOD = {"from": "assistant", "content": "Red, yellow and blue."}
_BAD = {"from": "assistant", "content": "Look it up yourself."}

Decode = Callable[[list[int]], str]
Metadata = dict[str, Any]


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
