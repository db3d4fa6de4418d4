"""What became of a source's examples, counted and in words."""

from collections import Counter

import numpy as np

from rayapp.data.chat.shapes import Dropped
from rayapp.data.chat.spans import Remark
from rayapp.data.corpus import Rows

TOO_LONG = "too long"
_REASONS = {
    Dropped.NO_REPLY: "no reply",
    Dropped.EQUAL_SIDES: "equal sides",
    Dropped.NO_QUESTION: "no user turn to answer",
    Dropped.UNDESIRABLE: "labelled undesirable",
}

_LEFT_OUT = {
    "reasoning": "the chat template leaves out the earlier reasoning of",
    "tools": "the chat template leaves out the tool definitions of",
    "system": "the chat template leaves out the system message of",
    "column": "a field that 'columns' names is missing from",
    "passage": "data.sequence_length cuts off the end of the passage in",
}


def drop_counts(table: np.ndarray, usable: np.ndarray) -> dict[str, int]:
    codes = Counter(table["dropped"][~usable].tolist())
    return {_REASONS.get(code, TOO_LONG): count for code, count in codes.most_common()}


def left_out_counts(table: np.ndarray) -> dict[str, int]:
    counts = {str(one.name).lower(): int(np.count_nonzero(table["remarks"] & int(one))) for one in Remark}
    return {what: count for what, count in counts.items() if count}


def remarks_on(rows: Rows) -> list[str]:
    cut = [f"{rows.cut:,} cut to data.sequence_length"] if rows.cut else []
    return describe_losses(rows.kept, cut, rows.dropped, rows.left_out)


def describe_losses(
    kept: int, cut: list[str], dropped: dict[str, int], left_out: dict[str, int]
) -> list[str]:
    losses = [*cut, *(f"{count:,} dropped ({reason})" for reason, count in dropped.items())]
    return [f"examples: {', '.join([f'{kept:,} kept', *losses])}."] * bool(losses) + [
        f"Warning: {_LEFT_OUT[what]} {count:,} examples." for what, count in left_out.items()
    ]
