"""Whether a run gains by copying its tokens from a store to each node. See docs/scale.md."""

from dataclasses import dataclass, replace

import numpy as np

from rayapp import storage
from rayapp.data.shards.corpus import Corpus
from rayapp.data.shards.sequences import WORD
from rayapp.data.shards.shard_file import token_dtype
from rayapp.recipe import Recipe

_WORKERS_ON_A_NODE = 8
# A cache that holds less than this share of the tokens would fill a disk to save few requests.
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class RemoteTokens:
    """The part of a run's tokens that lies in a store."""

    bytes: int
    files: int
    ranges_per_row: float

    @classmethod
    def of(cls, recipe: Recipe, corpus: Corpus, tokens_folder: str) -> "RemoteTokens":
        size = files = tokens = documents = 0
        for source in corpus.sources.values():
            width = (WORD if source.rows else token_dtype(corpus.tokenizer.vocab_size)).itemsize
            for shard in (*source.train, *source.validation):
                if not storage.is_local(shard.prefix or tokens_folder):
                    size += shard.tokens * (np.dtype(shard.dtype).itemsize if shard.dtype else width)
                    files, tokens, documents = files + 1, tokens + shard.tokens, documents + shard.documents
        data = recipe.data
        # The orders with indices put each row together from shuffled documents.
        cuts = 0 if data.order == "rayapp" else data.sequence_length * documents / max(1, tokens)
        # Their order file is in `tokens_folder`, wherever the tokens are.
        files += data.order != "rayapp" and not storage.is_local(tokens_folder)
        return cls(size, files, 1 + cuts)

    def open_cache(self, recipe: Recipe, rows: float, workers: int) -> storage.ChunkCache | None:
        """This node's cache, for `workers` that have `rows` left to read between them."""
        gigabytes = recipe.cluster.cache_gb
        if not (self.files and gigabytes):
            return None
        cache = storage.ChunkCache.open(None if gigabytes == "auto" else int(gigabytes * 1e9))
        if not cache:
            return None
        requests = rows * self.ranges_per_row * min(1, _WORKERS_ON_A_NODE / workers)
        cost_in_requests = self.bytes / storage.REQUEST_COST_BYTES + 2 * self.files
        fits = cache.space.bound >= _LEAST_SHARE * self.bytes
        return replace(cache, fills=fits and requests >= cost_in_requests)
