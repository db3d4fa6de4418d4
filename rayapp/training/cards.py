"""The memory and speed of NVIDIA's GPUs, from their data sheets. Needs no torch."""

import re
from typing import NamedTuple

GIB = 1 << 30


class Card(NamedTuple):
    name: str
    memory_bytes: int
    """As CUDA reports it, which is a little under the advertised size."""
    peak_flops: float | None
    """Dense bfloat16 with float32 sums. None if it is unknown, or the card has no bfloat16."""
    bfloat16: bool = True


# GiB and TFLOP/s. The first match counts.
_SHEETS = {
    "H100 PCIe": (79.1, 756),
    "H100 NVL": (93, 835),
    "H200 NVL": (139.7, 835),
    "H100": (79.1, 989),
    "H200": (139.7, 989),
    "GH200": (94.5, 989),
    "GB200": (184, 2500),
    "B200": (178, 2250),
    "A100 40GB": (39.4, 312),
    "A100": (79.1, 312),
    "A10G": (22, 70),
    "A10": (22, 125),
    "A40": (44.3, 150),
    "L40S": (44.3, 362),
    "L40": (44.3, 181),
    "L4": (22, 121),
    "RTX 4090": (23.5, 165),
    "RTX 3090": (23.5, 71),
    "V100 32GB": (31.7, None),
    "V100": (15.7, None),
    "T4": (14.5, None),
}
CARDS = [
    Card(name, int(memory * GIB), rate and rate * 1e12, rate is not None)
    for name, (memory, rate) in _SHEETS.items()
]


def card_named(name: str) -> Card | None:
    """Look a GPU up by a name from CUDA, Ray or a user, such as NVIDIA A100-SXM4-40GB, A100-40G or rtx4090."""
    words = _words(name)
    return next((card for card in CARDS if _words(card.name) <= words), None)


def card_found(name: str, memory_bytes: int, major_capability: int) -> Card:
    """Describe an installed GPU from what its driver reports."""
    known = card_named(name)
    return Card(name, memory_bytes, known.peak_flops if known else None, major_capability >= 8)


def _words(name: str) -> set[str]:
    spaced = re.sub(r"RTX(?=\d)", "RTX ", name.upper())
    return {re.sub(r"(?<=\d\d)GB$", "G", word) for word in re.split(r"[\s_-]+", spaced)}
