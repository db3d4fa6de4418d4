"""Write a piece's records for other tools, the kept ones apart from the dropped ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from rayapp import storage
from rayapp.data.curate import tables
from rayapp.data.curate.documents import Batches
from rayapp.data.curate.groups import KEPT
from rayapp.data.curate.signals import require_same_documents
from rayapp.data.read.columnar import parquet_file
from rayapp.data.read.fingerprints import unchanged
from rayapp.data.read.pieces import Piece
from rayapp.data.read.reader import opened
from rayapp.data.read.writing import as_json
from rayapp.errors import UserError, brief

Record = dict[str, Any]
ColumnTypes = dict[str, Any]
"""The Arrow type of each column. None stands for values of no common type, which are written as JSON."""
_ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class OutputTask:
    piece: Piece
    folder: str
    verdicts: str
    reasons: list[str]
    uris: dict[bool, str]
    """The file for the kept records and the one for the dropped, if there are any."""
    columns: dict[bool, ColumnTypes] | None = None
    """For Parquet, those of each file."""

    def records(self) -> Iterator[dict[bool, list[Record]]]:
        """A batch at a time, by whether they are kept."""
        reasons, done = tables.read(self.folder, self.verdicts)["reason"].tolist(), 0
        with unchanged(self.piece):
            for batch in Batches(self.piece, with_records=True):
                found: dict[bool, list[Record]] = {True: [], False: []}
                for index, reason in enumerate(reasons[done : done + len(batch.texts)]):
                    record = batch.record(index, kept=reason == KEPT)
                    found[reason == KEPT].append(
                        _with_reason(record, self.reasons[reason]) if reason else record
                    )
                done += len(batch.texts)
                yield found
        require_same_documents(self.piece, done == len(reasons))


def _with_reason(record: Record, reason: str) -> Record:
    own = {"original_reason": record["reason"]} if "reason" in record else {}
    return record | own | {"reason": reason}


@storage.retrying
def write_records(task: OutputTask) -> None:
    with ExitStack() as stack:
        writers: dict[bool, Callable[[list[Record]], None]] = {}
        for kept, uri in task.uris.items():
            file = stack.enter_context(storage.atomic_writer(uri))
            if task.columns:
                writers[kept] = stack.enter_context(closing(_ParquetWriter(file, task.columns[kept]))).write
            else:
                writers[kept] = partial(_write_lines, file)
        for found in task.records():
            for kept, write in writers.items():
                write(found[kept])


def _write_lines(file: IO[bytes], records: list[Record]) -> None:
    file.write(b"".join(as_json(one) + b"\n" for one in records))


@storage.retrying
def column_types(numbered: tuple[int, OutputTask]) -> tuple[int, dict[bool, ColumnTypes]]:
    """All kept files of a source must have one schema, and all dropped ones, or no tool reads them together."""
    number, task = numbered
    columns: dict[bool, ColumnTypes] = {True: {}, False: {}}
    stored = _stored_types(task.piece)
    for kept, records in (pair for found in task.records() for pair in found.items()):
        names = dict.fromkeys(name for one in records for name in one)
        own = {
            name: stored[name]
            if stored.get(name) is not None
            else _type_of([one.get(name) for one in records])
            for name in names
        }
        columns[kept] = united([columns[kept], own])
    return number, columns


def _stored_types(piece: Piece) -> ColumnTypes:
    """Parquet's own types, which Python's values do not show: widths, maps and nanoseconds."""
    if piece.reading.transform or any(span.file.format != "parquet" for span in piece.spans):
        return {}
    parts = []
    for span in piece.spans:
        with opened(span.file) as raw:
            fields = parquet_file(raw).schema_arrow
        # The reader has decoded JSON, and `reason` may be ours.
        parts.append(
            {
                one.name: one.type
                for one in fields
                if "arrow.json" not in str(one.type) and one.name != "reason"
            }
        )
    return united(parts)


def _type_of(values: list[Any]) -> Any:
    import pyarrow

    if {bool, float} <= set(map(type, values)):  # Arrow would make 1.0 of true.
        return None
    try:
        return pyarrow.array(values).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None


def united(parts: Iterable[ColumnTypes]) -> ColumnTypes:
    import pyarrow

    columns: ColumnTypes = {}
    for name, own in (pair for part in parts for pair in part.items()):
        if (known := columns.setdefault(name, own)) is None or own is None:
            columns[name] = None
        elif known != own:
            schemas = [pyarrow.schema({name: one}) for one in (known, own)]
            try:
                columns[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
            except pyarrow.ArrowException:
                columns[name] = None
    return columns


class _ParquetWriter:
    def __init__(self, file: IO[bytes], columns: ColumnTypes) -> None:
        import pyarrow.parquet

        # Parquet has no type for an object without fields.
        self._as_json = {name for name, type in columns.items() if type is None or "struct<>" in str(type)}
        self._schema = pyarrow.schema(columns | dict.fromkeys(self._as_json, pyarrow.json_()))
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema, compression="zstd")
        self._held: list[Any] = []

    def write(self, records: list[Record]) -> None:
        import pyarrow

        columns = {name: [one.get(name) for one in records] for name in self._schema.names}
        for name in self._as_json:
            columns[name] = [None if one is None else as_json(one) for one in columns[name]]
        try:
            self._held.append(pyarrow.table(columns, self._schema))
        except pyarrow.ArrowException as error:  # Such as fractions here, and huge whole numbers elsewhere.
            raise UserError(
                f"A field's values fit no one type of Parquet: {brief(error)}. Write JSON Lines."
            ) from None
        if sum(one.nbytes for one in self._held) >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        import pyarrow

        if any(self._held):
            self._writer.write_table(pyarrow.concat_tables(self._held))
        self._held.clear()
