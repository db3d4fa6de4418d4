"""What every way of measuring documents has in common, and the two that every curated source needs."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import numpy as np
import xxhash

from rayapp.data.curate.documents import Batch

Columns = dict[str, Any]
"""By its name, an array with a row for each document."""


@dataclass(frozen=True)
class Measure(ABC):
    """Gives some signals of each document. They are stored in one file for each piece."""

    version: ClassVar[int] = 1
    """It must change whenever the same document would get other signals."""
    signals: ClassVar[tuple[str, ...]] = ()
    """Those that a recipe can name."""
    needs_records: ClassVar[bool] = False

    @property
    def identity(self) -> list[object]:
        return [type(self).__name__, self.version, *astuple(self)]

    @abstractmethod
    def __call__(self, batch: Batch) -> Columns: ...


class Identity(Measure):
    """Where a document stands, and the hashes by which it is held out, sampled and matched with exact copies."""

    signals = ("characters",)

    def __call__(self, batch: Batch) -> Columns:
        documents = batch.documents
        originals = [_hash(one.original) for one in documents]
        pairs = list(zip(documents, originals, strict=True))
        return {
            "file": np.array(batch.files, np.uint32),
            "original_key": np.array(originals, np.uint64),
            "key": np.array(
                [key if one.content is one.original else _hash(one.content) for one, key in pairs], np.uint64
            ),
            "split_key": np.array(
                [key if one.split_by is one.original else _hash(one.split_by) for one, key in pairs],
                np.uint64,
            ),
            "examples": np.array([one.examples for one in documents], np.uint32),
            "characters": np.array(list(map(len, batch.texts)), np.uint32),
        }


class WordCounts(Measure):
    signals = ("words",)

    def __call__(self, batch: Batch) -> Columns:
        return {"words": batch.words.counts.astype(np.uint32), "unspaced": batch.words.unspaced()}


def ratio(counts: Any, totals: Any) -> np.ndarray:
    """0 where the total is."""
    return (np.asarray(counts) / np.maximum(1, totals)).astype(np.float32)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.strip().replace("\r\n", "\n").encode(errors="replace"))
