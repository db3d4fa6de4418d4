"""A piece's records, a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from rayapp.data.read.formats import BadRecord
from rayapp.data.read.pieces import Piece
from rayapp.data.read.records import Span, SpanReader

_BATCH_CHARS = 2 << 20


class Batches:
    """Yields lists of values, with each value's file and line. `interpreter` gives a span's `interpret`."""

    def __init__(
        self,
        piece: Piece,
        interpreter: Callable[[Span], Callable[[Any], Any] | None],
        characters: Callable[[Any], int] = len,
    ) -> None:
        self._piece, self._interpreter, self._characters = piece, interpreter, characters
        self.lines = self.skipped = 0
        self.first_skipped: tuple[int, int, str] | None = None

    def __iter__(self) -> Iterator[tuple[list[Any], list[int], list[int]]]:
        values, files, lines, chars = [], [], [], 0
        for file, span in enumerate(self._piece.spans):
            reader = SpanReader(span, self._piece.reading, self._interpreter(span))
            for record in reader:
                if isinstance(record, BadRecord):
                    self.skipped += 1
                    self.first_skipped = self.first_skipped or (file, *record)
                    continue
                line, value = record
                values.append(value)
                files.append(file)
                lines.append(line)
                if (chars := chars + self._characters(value)) >= _BATCH_CHARS:
                    yield values, files, lines
                    values, files, lines, chars = [], [], [], 0
            self.lines = reader.lines
        if values:
            yield values, files, lines
