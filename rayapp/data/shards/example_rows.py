"""The rows file: which examples make each row of a source. It is stored so that no worker need hold it."""

import bisect
import io
import math
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.shards import blocks, shard_file
from rayapp.data.shards.corpus import HeldOut, Rows, Shard, SourceShards
from rayapp.data.shards.example_notes import TOO_LONG, describe_notes, drop_counts, left_out_counts
from rayapp.data.shards.selection import read_kept
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.data import shares_of

FORMAT = 2
_UNCHECKED_FORMAT = 1
"""Shards without checksums keep rows of this format, since their runs refer to them by its names."""
ENTRY = np.dtype([("start", "<u8"), ("line", "<u8"), ("file", "<u4"), ("words", "<u4"), ("shard", "<u4")])
_HEADER = struct.Struct("<8sQ")
_OFFSET = np.dtype("<u8")


def with_rows(
    name: str, source: SourceShards, recipe: Recipe, tokens_folder: str, stored: dict[str, int]
) -> SourceShards:
    """Split a source's examples, put them into rows and store those. `stored` has each stored file's size."""
    data, train = recipe.data, recipe.train
    length = data.sequence_length - train.max_new_tokens
    packed = data.packing and train.spec.takes_conversations
    held_out = source.held_out or HeldOut(length, data.split)
    rules = {"length": length, "packed": packed, "split": "1" if source.validation else held_out.split}
    if held_out.length != length and not source.validation:
        rules["split_length"] = held_out.length
    ids = [[shard.used.id for shard in listed] for listed in (source.train, source.validation)]
    checked = shard_file.has_checksums((source.train or source.validation)[0].id)
    version = FORMAT if checked else _UNCHECKED_FORMAT
    rows_id = (shard_file.new_id if checked else storage.digest)(version, ids, rules)
    file, begun = file_name(rows_id), source.rows if source.rows and source.rows.id == rows_id else None
    if begun and stored.get(file) == begun.size:
        return source

    table, shard_of, notes = read_tables([*source.train, *source.validation], tokens_folder)
    usable = (table["dropped"] == 0) & (table["needs"] <= length)
    if source.validation:
        for_training, for_validation = usable & (shard_of < len(ids[0])), usable & (shard_of >= len(ids[0]))
    else:
        for_training, for_validation = (usable & part for part in _split(table, held_out))
    dropped, left_out = drop_counts(table, usable), left_out_counts(table, notes)
    if not (for_training if source.train else for_validation).any():
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        remedy = " Raise data.sequence_length." if TOO_LONG in dropped else ""
        message = f"data.sources.{name}: no example is left ({reasons}).{remedy}"
        raise UserError(" ".join([message, *describe_notes(left_out)]))

    first, second = (np.minimum(table[side], length).astype(np.int64) for side in ("first", "second"))
    parts = (np.flatnonzero(part) for part in (for_training, for_validation))
    groups = [_packed(one, table, first, length) if packed else (one, np.ones_like(one)) for one in parts]
    members, sizes = map(np.concatenate, zip(*groups, strict=True))
    entries = entries_of(table, shard_of, members)
    offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(_OFFSET)
    content = _HEADER.pack(b"RAYAPPRW", version) + offsets.tobytes() + entries.tobytes()
    checksum, uri = xxhash.xxh3_64_hexdigest(content), storage.join(tokens_folder, file)
    if begun and begun.checksum not in ("", checksum):
        raise UserError(
            f"{uri} is lost, and would now be rebuilt with other rows than this run began with. "
            "Restore it, or choose another name to start afresh."
        )
    content = _in_blocks(content, file) if checked else content
    if stored.get(file) != len(content):
        storage.write_bytes(uri, content)
    rows = Rows(
        id=rows_id,
        size=len(content),
        train=len(groups[0][1]),
        validation=len(groups[1][1]),
        train_tokens=int((first + second)[for_training].sum()),
        validation_tokens=int((first + second)[for_validation].sum()),
        kept=int(usable.sum()),
        cut=int((usable & (np.maximum(table["first"], table["second"]) > length)).sum()),
        dropped=dropped,
        left_out=left_out,
        checksum=checksum,
    )
    return replace(source, rows=rows, splits=None)


def _in_blocks(content: bytes, name: str) -> bytes:
    writer = blocks.BlockWriter(file := io.BytesIO(), name)
    writer.write(content)
    writer.pad()
    return file.getvalue()


def read_tables(
    listed: Sequence[Shard], tokens_folder: str
) -> tuple[np.ndarray, np.ndarray, list[dict[str, int]]]:
    """The table of every selected example, the place of each one's shard in the list, and the shards' notes."""
    uris = [storage.join(tokens_folder, shard_file.shard_name(shard.id)) for shard in listed]

    def selected(shard: Shard, uri: str, footer: shard_file.Footer) -> np.ndarray:
        table = shard_file.read_documents(uri, footer)
        return table[read_kept(shard.selection, shard.documents, tokens_folder)] if shard.selection else table

    with ThreadPoolExecutor(32) as pool:
        footers = list(pool.map(shard_file.read_footer, uris))
        tables = list(pool.map(selected, listed, uris, footers))
    if any(shard.selection for shard in listed):  # A shard may serve both training and validation.
        footers = list(dict(zip(uris, footers, strict=True)).values())
    shard_of = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    return np.concatenate(tables), shard_of, [footer.notes for footer in footers]


def entries_of(table: np.ndarray, shard_of: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    entries = np.empty(len(chosen), ENTRY)
    for field in ("start", "line", "file", "words"):
        entries[field] = table[field][chosen]
    entries["shard"] = shard_of[chosen]
    return entries


def read_entries(rows: Rows, numbers: Sequence[int], tokens_folder: str) -> list[np.ndarray]:
    """The examples of each row. Validation rows are numbered after those for training."""
    name, size = file_name(rows.id), _OFFSET.itemsize
    places = [(name, _HEADER.size + size * number, _HEADER.size + size * (number + 2)) for number in numbers]
    bounds = np.frombuffer(b"".join(shard_file.read_whole(tokens_folder, places)), _OFFSET).reshape(-1, 2)
    if (bounds[:, 0] >= bounds[:, 1]).any() or bounds.max(initial=0) > rows.kept:  # In format 1.
        raise blocks.damaged(storage.join(tokens_folder, name), "its rows are out of order")
    first_entry = _HEADER.size + size * (rows.train + rows.validation + 1)
    places = [(name, start, end) for start, end in (first_entry + ENTRY.itemsize * bounds).tolist()]
    return [np.frombuffer(content, ENTRY) for content in shard_file.read_whole(tokens_folder, places)]


def file_name(rows_id: str) -> str:
    return f"{rows_id}.rows"


def _split(table: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """Split by a hash of the content, so that repeats, and replies to one prompt, are never on both sides."""
    keys = table["key"]
    distinct = np.unique(keys[(table["dropped"] == 0) & (table["needs"] <= held_out.length)])
    _, validation_share, test_share = shares_of(held_out.split)
    validation = min(math.ceil(validation_share * len(distinct)), len(distinct) - 1)
    test = min(math.floor(test_share * len(distinct)), len(distinct) - 1 - validation)
    rank = np.searchsorted(distinct, keys)
    return rank >= validation + test, rank < validation


def _packed(chosen: np.ndarray, table: np.ndarray, lengths: np.ndarray, room: int) -> tuple[np.ndarray, ...]:
    """The examples in the order of their rows, and how many each row has."""
    chosen = chosen[np.argsort(table["key"][chosen], kind="stable")]  # Neighbours in a file are often alike.
    row_of = pack(lengths[chosen], room)
    return chosen[np.argsort(row_of, kind="stable")], np.bincount(row_of)


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each item's row. Longest first, each into the fullest row that still has room for it."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows_with: dict[int, list[int]] = {}
    rooms: list[int] = []
    placed, rows = [], 0
    for length in lengths[order].tolist():
        index = bisect.bisect_left(rooms, length)
        if index == len(rooms):
            row, room, rows = rows, capacity, rows + 1
        else:
            room = rooms[index]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[rooms.pop(index)]
        if (left := room - length) not in rows_with:
            bisect.insort(rooms, left)
        rows_with.setdefault(left, []).append(row)
        placed.append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[order] = placed
    return row_of
