"""A reward that differs within nearly every group, so that rayapp can skip no completion."""

from typing import Any


def variety(completion: str, record: dict[str, Any]) -> float:
    return len(set(completion)) / 50 + len(completion) / 1e4
