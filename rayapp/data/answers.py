"""The answer that a text gives, and the one that a record expects."""

import re
from decimal import Decimal
from typing import Any

from rayapp.data.formats import Unreadable

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"((?<![\w)])[-\N{{MINUS SIGN}}])?\$?({_DIGITS})(?:/({_DIGITS}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_DIGITS = 1000


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####`, as GSM8K writes its answers, or else the last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    _, mark, after = text.rpartition("####")
    numbers = (_NUMBER.findall(after)[:1] if mark else []) or _NUMBER.findall(text)
    if not numbers or max(map(len, numbers[-1])) > _MAX_DIGITS:
        return None
    minus, *parts = numbers[-1]
    above, below = (Decimal(part.replace(",", "") or 1) for part in parts)
    if not below:
        return None
    value = above if below == 1 else above / below
    return value.copy_negate() if minus else value


def expected_answer(record: dict[str, Any], field: str, numeric: bool) -> Decimal | str:
    if record.get(field) is None:
        raise Unreadable(f"a reward in train.grpo.rewards compares with {field!r}, which is not here")
    text = str(record[field])
    if (answer := final_number(text) if numeric else text.strip()) is None:
        raise Unreadable(f"{field!r} holds no number for the reward numeric_answer to compare with")
    return answer
