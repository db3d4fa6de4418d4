"""The files in `tokens/curation`: tables in Arrow's format, and arrays in parts. See docs/storage.md."""

import io
import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.curate.measure import Columns
from rayapp.data.shards import blocks

FORMAT = 1
"""Part of each file's name. These files can be made again, so a later format needs no reader for this one."""
_SIZES = struct.Struct("<QQ")
_OFFSET = np.dtype("<u8")


def folder_in(tokens_folder: str) -> str:
    return storage.join(tokens_folder, "curation")


def write(folder: str, name: str, batches: Sequence[Columns], counts: dict[str, Any] | None = None) -> None:
    """`counts` describe the table, and can be read without it."""
    import pyarrow

    body = io.BytesIO()
    if batches:
        table = pyarrow.concat_tables(map(pyarrow.table, batches)).combine_chunks()
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pyarrow.ipc.new_stream(body, table.schema, options=options) as stream:
            stream.write_table(table)
    head = json.dumps(counts or {}).encode()
    _store(folder, name, [_SIZES.pack(len(head), body.tell()), head, body.getvalue()])


def read_counts(folder: str, name: str) -> dict[str, Any]:
    head, _ = _sizes(folder, name)
    return json.loads(*blocks.read_checked(folder, [(name, _SIZES.size, _SIZES.size + head)]))


def read(folder: str, name: str) -> Columns:
    import pyarrow

    head, size = _sizes(folder, name)
    (body,) = blocks.read_checked(folder, [(name, _SIZES.size + head, _SIZES.size + head + size)])
    table = pyarrow.ipc.open_stream(body).read_all()
    # Unlike Arrow's `to_numpy`, this does not import pandas.
    return {
        name: np.from_dlpack(column.combine_chunks())
        if column.type.num_buffers == 2 and column.type != pyarrow.bool_()
        else np.array(column.to_pylist(), bool if column.type == pyarrow.bool_() else object)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def write_parts(folder: str, name: str, rows: np.ndarray, part_of: np.ndarray, parts: int) -> None:
    """Store rows that are sorted by `part_of`, so that each part can be read alone."""
    offsets = (parts + 1) * _OFFSET.itemsize + np.searchsorted(part_of, np.arange(parts + 1)) * rows.itemsize
    _store(folder, name, [offsets.astype(_OFFSET).tobytes(), rows.tobytes()])


def read_part(folder: str, names: Sequence[str], part: int, dtype: np.dtype) -> np.ndarray:
    """One part of each of the files, end to end."""
    places = [(name, part * _OFFSET.itemsize, (part + 2) * _OFFSET.itemsize) for name in names]
    bounds = (_SIZES.unpack(one) for one in blocks.read_checked(folder, places))
    places = [(name, start, end) for name, (start, end) in zip(names, bounds, strict=True) if start < end]
    return np.frombuffer(b"".join(blocks.read_checked(folder, places)), dtype)


def _sizes(folder: str, name: str) -> tuple[int, int]:
    head, body = _SIZES.unpack(*blocks.read_checked(folder, [(name, 0, _SIZES.size)]))
    return head, body


def _store(folder: str, name: str, contents: list[bytes]) -> None:
    with storage.atomic_writer(storage.join(folder, name)) as file:
        writer = blocks.BlockWriter(file, name)
        for content in contents:
            writer.write(content)
        writer.pad()
