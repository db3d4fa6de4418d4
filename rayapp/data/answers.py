"""The answer that a text gives."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####`, as GSM8K writes its answers, or else the last number."""
    _, mark, after = text.rpartition("####")
    numbers = (_NUMBER.findall(after)[:1] if mark else []) or _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None
