"""A shuffle that is computed one position at a time, and so needs no index."""

from typing import Any

import numpy as np

from rayapp import storage

_MASK = (1 << 64) - 1
_ROUNDS = 6
# Narrower halves give a Feistel network too few distinct shuffles of a small set.
_MIN_HALF_BITS = 3


def key_of(*parts: object) -> int:
    """64 bits from a seed and names. Stored runs depend on this staying as it is."""
    return int(storage.digest(*parts)[:16], 16)


def permute(position: int, size: int, key: int, inverse: bool = False) -> int:
    """Where a keyed shuffle of range(size) sends `position`: a Feistel network with cycle walking."""
    if not 0 <= position < size:
        raise IndexError(f"{position} is outside range({size})")
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    # The inverse takes the rounds backwards, with the halves swapped.
    rounds = range(_ROUNDS, 0, -1) if inverse else range(1, _ROUNDS + 1)
    left, right = position >> half_bits, position & half_mask
    if inverse:
        left, right = right, left
    while True:
        for round_number in rounds:
            mixed = mix(key + (right << 3 | round_number) * 0x9E3779B97F4A7C15)
            left, right = right, left ^ (mixed & half_mask)
        position = right << half_bits | left if inverse else left << half_bits | right
        if position < size:
            return position


def scrambled(numbers: np.ndarray, key: int) -> np.ndarray:
    """64 bits for each number. Sorted, they give a shuffle that no version of NumPy can change."""
    return mix((numbers.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + key)


def shuffled(size: int, key: int) -> np.ndarray:
    """A whole shuffle of range(size) at once, for data that is in memory anyway."""
    return np.argsort(scrambled(np.arange(size), key))


def mix(value: Any) -> Any:
    """SplitMix64's finaliser, of a number or an array."""
    value = value & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
