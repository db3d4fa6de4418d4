"""Keeps the encoded splits beside the data, and reuses them until the data or its preprocessing changes."""

import json
import os
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rayapp import storage
from rayapp.data.read import compression
from rayapp.data.read.fingerprints import fingerprint_file, require_unchanged
from rayapp.errors import UserError
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.preparation import Prepared, Sources
from rayapp.tabular.data.rows import Ragged, Rows, from_arrow, to_arrow
from rayapp.tabular.data.sheet import CACHE_MARK, locate
from rayapp.tabular.data.splitting import SPLITS
from rayapp.tabular.data.tokens import pretrained_tokenizer

FORMAT = 2
_NUMBERS = "__row__"


class Cache:
    def __init__(self, config: Config, sources: Sources, seed: int, metadata: Metadata | None) -> None:
        files = {role: locate(path, sources.format) for role, path in sources.paths.items()}
        stem, extension = os.path.splitext(next(iter(sources.paths.values())).rstrip("/"))
        stem = os.path.splitext(stem)[0] if extension in compression.EXTENSIONS else stem
        self.metadata_uri = f"{stem}.meta.json"
        self._uris = {split: f"{stem}.{split}.parquet" for split in SPLITS}
        self._fingerprints = {one: fingerprint_file(one) for listed in files.values() for one in listed}
        contents = {role: [(one.format, self._fingerprints[one]) for one in files[role]] for role in files}
        settings = encoding_settings(config)
        self._key = storage.digest(FORMAT, contents, sources.header, seed, metadata, settings)

    def read(self) -> Prepared | None:
        """None if the cache is missing, stale or damaged, so that it is made again."""
        with suppress(OSError, UserError, ValueError, KeyError, pa.ArrowException):
            metadata, splits = storage.read_json(self.metadata_uri), {}
            for split, uri in self._uris.items():
                with storage.open_file(uri) as file:
                    columns = _columns_of(pq.ParquetFile(file).read())
                if _mark_of(uri) != self._mark_for(metadata, split, columns):
                    return None
                numbers = columns.pop(_NUMBERS)
                splits[split] = Rows(numbers, columns, np.ones(len(numbers), bool))
            return Prepared(metadata, splits)
        return None

    def write(self, prepared: Prepared) -> None:
        self._require_replaceable()
        require_unchanged(list(self._fingerprints), list(self._fingerprints.values()))
        for split, rows in prepared.splits.items():
            columns = rows.columns | {_NUMBERS: rows.numbers}
            table = pa.table({name: to_arrow(column) for name, column in columns.items()})
            mark = self._mark_for(prepared.metadata, split, _columns_of(table))
            with storage.atomic_writer(self._uris[split]) as file:
                pq.write_table(table.replace_schema_metadata({CACHE_MARK: mark}), file)
        storage.write_json(self.metadata_uri, prepared.metadata, indent=2)

    def _require_replaceable(self) -> None:
        """Only a cache is overwritten, ours or Ludwig's. A user's own x.test.parquet may have that name."""
        stored: Any = storage.read_json(self.metadata_uri) if storage.exists(self.metadata_uri) else {}
        entries = stored.values() if isinstance(stored, dict) else [None]
        is_feature = [isinstance(one, dict) and "preprocessing" in one for one in entries]
        if any(is_feature) and isinstance(stored.get("checksum"), str):  # Ludwig's cache.
            return
        foreign = [uri for uri in self._uris.values() if storage.exists(uri) and not _mark_of(uri)]
        if not all(is_feature):
            foreign.append(self.metadata_uri)
        if foreign:
            raise UserError(f"{foreign[0]} exists and is no cache, so it is not overwritten. Move it away.")

    def _mark_for(self, metadata: Any, split: str, columns: dict[str, Any]) -> bytes:
        """The value that a valid file has in its Parquet metadata. It includes a checksum of the columns."""
        checksums = {name: _checksum(column) for name, column in columns.items()}
        key = storage.digest(self._key, metadata, split, checksums)
        return json.dumps({"format": FORMAT, "key": key}).encode()


def _mark_of(uri: str) -> bytes | None:
    with suppress(pa.ArrowException, ValueError), storage.open_file(uri) as file:
        return (pq.read_schema(file).metadata or {}).get(CACHE_MARK)
    return None


def _columns_of(table: pa.Table) -> dict[str, Any]:
    return {name: from_arrow(table[name].combine_chunks()) for name in table.schema.names}


def _checksum(column: Any) -> str:
    if isinstance(column, Ragged):
        return _checksum(column.values) + _checksum(column.offsets)
    if column.dtype == object:
        return storage.digest(column.tolist())
    return xxhash.xxh3_64_hexdigest(column.tobytes())


def encoding_settings(config: Config) -> Any:
    """The parts of a config that the encoded splits depend on."""
    features = [
        [one.name, one.type, one.column, hasattr(one, "decoder"), one.preprocessing.model_dump(mode="json")]
        for one in config.features
    ]
    names = filter(None, map(config.tokenizer_of, config.features))
    tokenizers = [[name, pretrained_tokenizer(name).get_vocab()] for name in names]
    whole = config.plain()
    # Earlier releases ignored this key. Their caches stay valid without it, and must not be used with it.
    if ratio := whole["preprocessing"].pop("oversample_minority"):
        whole["preprocessing"]["oversampled_to"] = ratio
    return config.model_type, features, tokenizers, whole["preprocessing"], whole.get("prompt")
