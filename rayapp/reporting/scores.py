"""Models' scores side by side."""

from collections.abc import Sequence
from typing import Any

from rayapp.runs.results import flat_scores

_DIGITS = {"loss": 4, "perplexity": 3, "bits_per_byte": 4}
_SETTINGS = ("files", "sequence_length", "stride")


def score_rows(results: Sequence[Any]) -> tuple[list[str], list[list[str]]]:
    """A header and rows. Each model after the first has its difference from that, and the interval."""
    first, header = flat_scores(results[0].scores), [""]
    for one in results:
        header += [one.model, "difference (95% interval)"] if one.differences else [one.model]

    def row(label: str, key: str, file: str | None = None) -> list[str]:
        cells = [label]
        for one in results:
            cells.append(_number(key, (one.scores["files"][file] if file else flat_scores(one.scores))[key]))
            if one.differences:
                compared = not file and key in one.differences
                cells.append(_difference(key, **one.differences[key]) if compared else "")
        return cells

    rows = [row(key, key) for key in first if key not in _SETTINGS and "_stderr" not in key.partition("/")[2]]
    if len(first.get("files", ())) > 1:
        rows += [row(f"{file}: {key}", key, file) for file in first["files"] for key in _DIGITS]
    return header, rows


def _number(key: str, value: float, sign: str = "") -> str:
    return (
        f"{value:,}"
        if isinstance(value, int)
        else f"{value:{sign},.{_DIGITS.get(key, 4 if '/' in key else 2)}f}"
    )


def _difference(key: str, difference: float, low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return _number(key, difference, "+")
    return "{} ({} to {})".format(*(_number(key, one, "+") for one in (difference, low, high)))
