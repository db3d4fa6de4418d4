"""A record that was read from any format, as JSON."""

import json
from functools import partial
from typing import Any

import pydantic_core

_plain = partial(pydantic_core.to_jsonable_python, bytes_mode="base64", serialize_unknown=True)


def as_json(value: Any) -> bytes:
    # What replaces a lone surrogate here is JSON's own escape for it.
    return json.dumps(value, ensure_ascii=False, default=_plain).encode(errors="backslashreplace")
