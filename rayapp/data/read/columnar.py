"""Parquet and Arrow files: batches of columns, and their rows as records."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any

from rayapp.data.read import formats
from rayapp.data.read.field_paths import json_or_itself
from rayapp.data.read.formats import BadFile, BadRecord, Records

ROWS_AT_ONCE = 256
_ARROW_FILE = b"ARROW1"
_END_MARKER_BYTES = 4

Choose = Callable[[Any], list[str]]
"""Picks the columns to read from a schema."""


def parquet_file(raw: IO[bytes]) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(_seekable(raw), buffer_size=1 << 22, pre_buffer=False)


def batches(
    raw: IO[bytes], format: str, choose: Choose, size: int, start: int = 0, end: int | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield each batch with the number of its first row. `start` and `end` are row groups of Parquet."""
    first = 1
    if format == "parquet":
        file = parquet_file(raw)
        first += sum(file.metadata.row_group(group).num_rows for group in range(start))
        groups = range(start, file.num_row_groups if end is None else end)
        found = file.iter_batches(size, groups, choose(file.schema_arrow), use_threads=False)
    else:
        found = _arrow_batches(_seekable(raw), choose, size)
    for batch in found:
        yield first, batch
        first += len(batch)


def rows(raw: IO[bytes], format: str, column: str | None, start: int, end: int | None) -> Records:
    """Yield a record for each row. The row's number in the whole file stands for its line."""

    def choose(schema: Any) -> list[str]:
        if column and not formats.columns_for(schema.names, column):
            raise BadFile(1, formats.no_column(schema.names, column))
        return formats.columns_for(schema.names, column) if column else list(schema.names)

    for first, batch in batches(raw, format, choose, ROWS_AT_ONCE, start, end):
        plain = column if column and formats.find_column(batch.schema.names, column) is not None else None
        for row, value in enumerate(batch.column(0).to_pylist() if plain else _objects(batch), first):
            if sum(map(len, texts_in(value))) > formats.MAX_RECORD_CHARS:
                yield BadRecord(row, formats.TOO_LONG)
            else:
                yield formats.cell(row, value, plain) if plain else formats.field(row, value, column)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for one in value.values() if isinstance(value, dict) else value:
            yield from texts_in(one)


def unpadded(value: Any) -> Any:
    """Remove the nulls with which Arrow gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: unpadded(one) for key, one in value.items() if one is not None}
    return [unpadded(one) for one in value] if isinstance(value, list) else value


def _objects(batch: Any) -> list[dict[str, Any]]:
    objects = batch.to_pylist(maps_as_pydicts="lossy")
    for field in batch.schema:
        if "arrow.json" in str(field.type):
            for one in objects:
                one[field.name] = _with_json_decoded(one[field.name], field.type)
    return objects


def _with_json_decoded(value: Any, type: Any) -> Any:
    """`datasets` stores values of mixed types, such as turns with and without tool calls, as JSON text."""
    if isinstance(value, str) and getattr(type, "extension_name", None) == "arrow.json":
        return json_or_itself(value)
    if isinstance(value, dict) and hasattr(type, "fields"):
        return {one.name: _with_json_decoded(value[one.name], one.type) for one in type.fields}
    if isinstance(value, list) and hasattr(type, "value_type"):
        return [_with_json_decoded(one, type.value_type) for one in value]
    return value


def _seekable(raw: IO[bytes]) -> IO[bytes]:
    """These files are read from their end, which a compressed stream cannot seek to."""
    return raw if raw.seekable() else io.BytesIO(raw.read())


def _arrow_batches(raw: IO[bytes], choose: Choose, size: int) -> Iterator[Any]:
    for stored in _stored_batches(raw):
        batch = stored.select(choose(stored.schema))
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones.
        yield from (batch.slice(start, size) for start in range(0, len(batch), size))


def _stored_batches(raw: IO[bytes]) -> Iterator[Any]:
    """Read Arrow's file form, which Feather is too, or streams that follow one another."""
    import pyarrow.ipc

    head, size = raw.read(8), raw.seek(0, io.SEEK_END)
    if head.startswith(_ARROW_FILE):
        file = pyarrow.ipc.open_file(raw)
        yield from map(file.get_batch, range(file.num_record_batches))
        return
    raw.seek(0)
    while raw.tell() < size:
        stream, last_end = pyarrow.ipc.open_stream(raw), raw.tell()
        for batch in stream:
            last_end = raw.tell()
            yield batch
        if raw.tell() < last_end + _END_MARKER_BYTES:  # Arrow takes the file's end for the stream's.
            raise ValueError(f"Truncated Arrow stream. {formats.COPY_AGAIN}")
