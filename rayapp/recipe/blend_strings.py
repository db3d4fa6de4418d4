"""Turn Megatron's blend strings into a recipe's sources."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_SOURCES = 32766
DEFAULT_SPLIT = "969,30,1"
_PER_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")


class Blend(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None


def read_blend(blend: str | Sequence[Any]) -> Blend:
    """Parse `WEIGHT PREFIX ...` or `PREFIX ...`. Raises ValueError for anything else."""
    words = blend.split() if isinstance(blend, str) else list(map(str, blend))
    numbers = list(map(_number, words))
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words) and any(number is not None for number in numbers):
        raise ValueError("in a blend, put a weight before every prefix or before none.")
    if not all(0 < weight < float("inf") for weight in weights):
        raise ValueError("a blend's weights are numbers above 0.")
    if not 0 < len(prefixes := words[1::2] if weights else words) <= MAX_SOURCES:
        raise ValueError(f"a blend names from 1 to {MAX_SOURCES:,} prefixes, not {len(prefixes):,}.")
    return Blend(prefixes, weights or None)


def split_numbers(split: str) -> list[str]:
    return re.findall(r"[.0-9]+", split)


def with_named_sources(data: dict[str, Any]) -> dict[str, Any]:
    """Expand `sources` in a `data` section, if it is a blend string or one for each split."""
    sources = data.get("sources")
    if isinstance(sources, dict) and sources and sources.keys() <= set(_PER_SPLIT):
        if "split" in data:
            raise ValueError("a blend for each split uses its files whole, so it takes no 'split'.")
        train, valid = (_sources(sources[key]) if sources.get(key) else [] for key in _PER_SPLIT[:2])
        train = [{"path": train[0]["path"]}] if len(train) == 1 else train
        scored = [{"validation": one["path"]} for one in valid]
        return data | {"sources": _named([*train, *scored]), "split": "1"}
    if data.get("order") == "megatron" and isinstance(split := data.get("split", DEFAULT_SPLIT), str):
        data = data | {"split": ",".join(split_numbers(split))}
    return data | {"sources": named_blend(sources)} if isinstance(sources, str) else data


def named_blend(blend: str) -> dict[str, dict[str, Any]]:
    return _named(_sources(blend))


def _sources(blend: Any) -> list[dict[str, Any]]:
    prefixes, weights = read_blend(blend if isinstance(blend, list) else str(blend))
    return [{"path": path} | ({"weight": weights[i]} if weights else {}) for i, path in enumerate(prefixes)]


def _named(sources: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    named, seen = {}, Counter[str]()
    for source in sources:
        name = re.split("[/:]", (source.get("path") or source["validation"]).rstrip("/"))[-1]
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = source
    return named


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
