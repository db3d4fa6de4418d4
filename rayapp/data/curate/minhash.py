"""MinHash: keys that two documents share with a probability that rises steeply with their similarity."""

from dataclasses import dataclass

import numpy as np
import xxhash

from rayapp.data.curate.documents import Batch
from rayapp.data.curate.measure import Columns, Measure
from rayapp.data.permutation import key_of, mix, scrambled

_KEY = key_of("minhash")


@dataclass(frozen=True)
class MinHash(Measure):
    ngram: int
    bands: int
    rows: int

    def __call__(self, batch: Batch) -> Columns:
        words, documents = batch.words, batch.documents
        # A text of fewer words is one run.
        counts = np.maximum(1, words.counts - self.ngram + 1)
        starts = np.cumsum(counts) - counts
        firsts = np.arange(counts.sum()) + np.repeat(words.bounds[:-1] - starts, counts)
        runs = words.hashes_with_spaces(
            firsts, np.minimum(firsts + self.ngram, np.repeat(words.bounds[1:], counts))
        )
        runs = (runs >> 32).astype(np.uint32) | 1  # Odd, so that no factor below keeps it small.

        factors = scrambled(np.arange(self.bands * self.rows), _KEY).astype(np.uint32) | 1
        least, permuted = np.empty((len(factors), len(documents)), np.uint32), np.empty_like(runs)
        for factor, row in zip(factors, least, strict=True):
            np.minimum.reduceat(np.multiply(runs, factor, out=permuted), starts, out=row)

        # Texts that are shorter than a run, such as sums or emoji, are alike only if they are equal.
        salts = (
            one.label + ("" if count >= self.ngram else one.content.strip())
            for one, count in zip(documents, words.counts, strict=True)
        )
        keys = np.array([xxhash.xxh3_64_intdigest(one.encode(errors="replace")) for one in salts], np.uint64)
        keys = keys + scrambled(np.arange(self.bands), _KEY)[:, None]
        for row in least.reshape(self.rows, self.bands, -1):
            keys = mix(keys + row)
        return {f"band_{number}": band for number, band in enumerate(keys)}
