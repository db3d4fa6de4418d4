"""Shards' footers, kept together so that a new run on a million shards does not make a million requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rayapp import storage
from rayapp.data import shards
from rayapp.errors import UserError


class FooterCache:
    def __init__(self, tokens_folder: str, key: object, stored: dict[str, int]) -> None:
        """Recipes with the same `key` replace each other's cache, which costs only time."""
        self._folder, self._stored = tokens_folder, stored
        self._uri = storage.join(tokens_folder, "footers", f"{storage.digest(shards.FORMAT, key)}.json")
        self._known: dict[str, shards.Footer] = {}

    def read(self, shard_ids: list[str]) -> list[shards.Footer]:
        """From the shard itself unless its size is as the cache says."""
        cached: dict[str, Any] = {}
        with suppress(FileNotFoundError, UserError):
            cached = storage.read_json(self._uri) if shard_ids else {}
        for shard_id in cached.keys() & shard_ids:
            footer = shards.Footer(*cached[shard_id])
            if shards.file_bytes(footer) == self._stored[shards.shard_name(shard_id)]:
                self._known[shard_id] = footer
        unknown = [shard_id for shard_id in shard_ids if shard_id not in self._known]
        with ThreadPoolExecutor(64) as pool:
            uris = (storage.join(self._folder, shards.shard_name(shard_id)) for shard_id in unknown)
            footers = self._known | dict(zip(unknown, pool.map(shards.read_footer, uris), strict=True))
        return [footers[shard_id] for shard_id in shard_ids]

    def keep(self, footers: dict[str, shards.Footer]) -> None:
        if footers.keys() - self._known.keys():
            with suppress(OSError):  # Looking at shards needs no right to write.
                storage.write_json(self._uri, {key: list(vars(one).values()) for key, one in footers.items()})
