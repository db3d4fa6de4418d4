"""One example as 32-bit words: three lengths, the tokens of its one or two sides, and its metadata as JSON."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp.data.tokenize.chat_encoding import TRAINED

WORD = np.dtype("<u4")


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Tokens that attend to each other and to nothing else."""

    ids: np.ndarray
    trained: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, words: np.ndarray) -> "TokenSequence":
        return cls(words & ~TRAINED, words >= TRAINED)

    @classmethod
    def continuing(cls, prompt: np.ndarray, completion: np.ndarray) -> "TokenSequence":
        ids = np.concatenate([prompt, completion])
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    @property
    def prompt_length(self) -> int:
        return int(self.trained.argmax()) if self.trained.any() else len(self)

    def until(self, end: int) -> "TokenSequence":
        return TokenSequence(self.ids[:end], self.trained[:end])

    def runs(self) -> list[tuple[list[int], bool]]:
        """The consecutive spans of trained and of untrained tokens, each with whether it is trained."""
        edges = np.flatnonzero(np.diff(self.trained)) + 1
        parts = zip(np.split(self.ids, edges), np.split(self.trained, edges), strict=True)
        return [(ids.tolist(), bool(trained[0])) for ids, trained in parts]


def to_bytes(sides: list[np.ndarray], metadata: dict[str, Any]) -> bytes:
    text = json.dumps(metadata, default=str).encode() if metadata else b""
    lengths = np.array([len(sides[0]), len(sides[1]) if len(sides) > 1 else 0, len(text)], WORD)
    return b"".join([lengths.data, *(side.data for side in sides), text, b" " * (-len(text) % WORD.itemsize)])


def from_bytes(content: bytes) -> tuple[list[TokenSequence], dict[str, Any]]:
    words = np.frombuffer(content, WORD)
    first, second, text = words[:3].tolist()
    sides = [TokenSequence.of(side) for side in np.split(words[3 : 3 + first + second], [first]) if len(side)]
    return sides, json.loads(words[3 + first + second :].tobytes()) if text else {}
