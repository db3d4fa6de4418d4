"""Look up a record's value by a field's name, or by a dotted path such as `reward_model.ground_truth`."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_INDEX = re.compile(r"-?[0-9]{1,9}")


def value_at(record: Any, path: str) -> Any:
    """The value at `path`, or None. A number indexes a list, and JSON text, as in a table's cell, is parsed.

    >>> value_at({"a": {"b": ["x", "y"]}}, "a.b.-1"), value_at({"a.b": 1, "a": {"b": 2}}, "a.b")
    ('y', 1)
    """
    record = json_or_itself(record)
    if isinstance(record, list) and _INDEX.fullmatch(index := path.partition(".")[0]):
        record = {index: record[int(index)]} if -len(record) <= int(index) < len(record) else {}
    if not isinstance(record, dict):
        return None
    for key, rest in first_steps(record, path):
        if (value := record[key] if rest is None else value_at(record[key], rest)) is not None:
            return value
    return None


def first_steps(keys: Iterable[str], path: str) -> Iterator[tuple[str, str | None]]:
    """Each key that the path may begin with, and the rest of the path, or None if the key is all of it.

    Longer keys come first, so one that contains a dot is found. Case and outer spaces count only between equals.
    """
    names, parts = [key for key in keys if isinstance(key, str)], path.split(".")
    for count in range(len(parts), 0, -1):
        head, rest = ".".join(parts[:count]), ".".join(parts[count:]) if count < len(parts) else None
        alike = [head] if head in names else [key for key in names if folded(key) == folded(head)]
        yield from ((key, rest) for key in alike)


def folded(key: str) -> str:
    return key.strip().lower()


def json_or_itself(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
