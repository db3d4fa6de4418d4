"""Megatron's mock corpus, computed instead of read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

PATH = "demo:mock"
SPLIT = "1,1,1"
SEQUENCES = 100_000


@functools.cache
def lengths() -> np.ndarray:
    return np.random.default_rng(0).integers(1, 4096, SEQUENCES, dtype=np.int32)


@functools.cache
def _ends() -> np.ndarray:
    return np.cumsum(lengths(), dtype=np.int64)


@dataclass(frozen=True)
class MockTokens:
    vocab_size: int
    end_id: int

    def sequence_at(self, token: int) -> int:
        return int(np.searchsorted(_ends(), token, "right"))

    def read(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        places = np.concatenate([np.arange(start, end) for start, end in spans])
        sequences = np.searchsorted(_ends(), places, "right")
        left = _ends()[sequences] - places
        return np.where(left == 1, self.end_id, (lengths()[sequences] - left + 1) % self.vocab_size)
