"""A cache of shards' footers, so that a new run on a million shards does not make a million requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rayapp import storage
from rayapp.data.shards import shard_file
from rayapp.errors import Damaged, UserError

FORMAT = 2


class FooterCache:
    def __init__(self, tokens_folder: str, key: object, stored: dict[str, int]) -> None:
        """Recipes with the same `key` replace each other's cache, which costs only time."""
        self._folder, self._stored = tokens_folder, stored
        self._uri = storage.join(tokens_folder, "footers", f"{storage.digest(FORMAT, key)}.json")
        self._known: dict[str, shard_file.Footer] = {}

    def read(self, shard_ids: list[str]) -> list[shard_file.Footer | None]:
        """Each shard's footer, or None if it is damaged. A cached one serves if the file's size fits it."""
        cached: dict[str, Any] = {}
        with suppress(FileNotFoundError, UserError, KeyError):
            cached = storage.read_checked_json(self._uri, FORMAT)["footers"] if shard_ids else {}
        for shard_id in cached.keys() & shard_ids:
            if self._fits(shard_id, footer := shard_file.Footer(*cached[shard_id])):
                self._known[shard_id] = footer
        unknown = [shard_id for shard_id in shard_ids if shard_id not in self._known]
        with ThreadPoolExecutor(64) as pool:
            footers = self._known | dict(zip(unknown, pool.map(self._from_shard, unknown), strict=True))
        return [footers[shard_id] for shard_id in shard_ids]

    def keep(self, footers: dict[str, shard_file.Footer]) -> None:
        if footers.keys() - self._known.keys():
            listed = {key: list(vars(one).values()) for key, one in footers.items()}
            with suppress(OSError):  # Looking at shards needs no right to write.
                storage.write_checked_json(self._uri, {"format": FORMAT, "footers": listed})

    def _from_shard(self, shard_id: str) -> shard_file.Footer | None:
        try:
            footer = shard_file.read_footer(storage.join(self._folder, shard_file.shard_name(shard_id)))
        except Damaged:
            return None
        return footer if self._fits(shard_id, footer) else None

    def _fits(self, shard_id: str, footer: shard_file.Footer) -> bool:
        name = shard_file.shard_name(shard_id)
        return shard_file.file_bytes(footer, name) == self._stored[name]
