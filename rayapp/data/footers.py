"""Shards' footers, kept together so that a new run on a million shards does not make a million requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rayapp import storage
from rayapp.data import shards
from rayapp.errors import Damaged, UserError

FORMAT = 2


class FooterCache:
    def __init__(self, tokens_folder: str, key: object, stored: dict[str, int]) -> None:
        """Recipes with the same `key` replace each other's cache, which costs only time."""
        self._folder, self._stored = tokens_folder, stored
        self._uri = storage.join(tokens_folder, "footers", f"{storage.digest(FORMAT, key)}.json")
        self._known: dict[str, shards.Footer] = {}

    def read(self, shard_ids: list[str]) -> list[shards.Footer | None]:
        """From the shard itself unless its size is as the cache says. None for a damaged one."""
        cached: dict[str, Any] = {}
        with suppress(FileNotFoundError, UserError, KeyError):
            cached = storage.read_checked_json(self._uri, FORMAT)["footers"] if shard_ids else {}
        for shard_id in cached.keys() & shard_ids:
            if self._fits(shard_id, footer := shards.Footer(*cached[shard_id])):
                self._known[shard_id] = footer
        unknown = [shard_id for shard_id in shard_ids if shard_id not in self._known]
        with ThreadPoolExecutor(64) as pool:
            footers = self._known | dict(zip(unknown, pool.map(self._from_shard, unknown), strict=True))
        return [footers[shard_id] for shard_id in shard_ids]

    def keep(self, footers: dict[str, shards.Footer]) -> None:
        if footers.keys() - self._known.keys():
            listed = {key: list(vars(one).values()) for key, one in footers.items()}
            with suppress(OSError):  # Looking at shards needs no right to write.
                storage.write_checked_json(self._uri, {"format": FORMAT, "footers": listed})

    def _from_shard(self, shard_id: str) -> shards.Footer | None:
        try:
            footer = shards.read_footer(storage.join(self._folder, shards.shard_name(shard_id)))
        except Damaged:
            return None
        return footer if self._fits(shard_id, footer) else None

    def _fits(self, shard_id: str, footer: shards.Footer) -> bool:
        name = shards.shard_name(shard_id)
        return shards.file_bytes(footer, name) == self._stored[name]
