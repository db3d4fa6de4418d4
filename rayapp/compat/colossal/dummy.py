"""Files of equal rows, for trying the preparation."""

import json

from rayapp import storage

_FILES, _ROWS = 3, 1001
_QUESTION = {"from": "user", "content": "Which three colours does a painter mix all the others from?"}
_GOOD = {"from": "assistant", "content": "Red, yellow and blue."}
_BAD = {"from": "assistant", "content": "Look it up yourself."}
_RECORDS = {
    "sft": {"messages": [_QUESTION, _GOOD]},
    "prompt": {"messages": [_QUESTION]},
    "preference": {"context": [_QUESTION], "chosen": [_GOOD], "rejected": [_BAD]},
    "kto": {"prompt": [_QUESTION], "completion": _GOOD, "label": True},
}


def write_dummy_data(folder: str, kind: str) -> list[str]:
    uris = [storage.join(folder, f"dummy-{number}.jsonl") for number in range(_FILES)]
    for uri in uris:
        storage.write_bytes(uri, (json.dumps(_RECORDS[kind]) + "\n").encode() * _ROWS)
    return uris
