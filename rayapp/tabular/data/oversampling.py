"""`preprocessing.oversample_minority`: repeats the training rows of a binary output's rarer class."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rayapp.data.permutation import key_of, shuffled
from rayapp.errors import UserError
from rayapp.tabular.data.rows import Rows


def oversample_minority(
    rows: Rows, outputs: list[Any], ratio: float, seed: int, note: Callable[[str], None]
) -> Rows:
    """Repeat minority rows until there are `ratio` times as many as majority rows.

    Every row is kept, and copies are spread evenly. The seed picks the rows that get one copy more.
    """
    if [one.type for one in outputs] != ["binary"]:
        note(
            "preprocessing.oversample_minority has no effect: it needs exactly one output, of the type binary."
        )
        return rows
    labels = rows.columns[output := outputs[0].name]
    minority, majority = sorted((np.flatnonzero(labels), np.flatnonzero(~labels)), key=len)
    if not len(minority):
        raise UserError(
            f"preprocessing.oversample_minority has no row to repeat: all {len(rows):,} training rows have the "
            f"same value of {output!r}. Add rows with the other value, or use a split of the type stratify."
        )
    if (wanted := round(ratio * len(majority))) <= len(minority):
        note(
            f"preprocessing.oversample_minority of {ratio:g} adds no row: the training split already has "
            f"{len(minority):,} rows of the rarer value of {output!r}, and {len(majority):,} of the other."
        )
        return rows
    repeated = np.resize(minority[shuffled(len(minority), key_of(seed, "oversample"))], wanted)
    return rows[np.sort(np.concatenate([majority, repeated]))]
