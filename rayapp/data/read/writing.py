"""A record that was read from any format, as JSON."""

import base64
import json
from typing import Any

import pydantic_core


def as_json(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:  # JSON has no NaN.
        return as_json(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None))
    return text.encode(errors="backslashreplace")  # For a lone surrogate, that is JSON's own escape.


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return pydantic_core.to_jsonable_python(value, serialize_unknown=True)
