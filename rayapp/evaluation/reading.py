"""Reading an evaluation's files with the reader of training data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rayapp.data.read.columnar import texts_in
from rayapp.data.read.files import InputFile
from rayapp.data.read.reader import ReadOptions, Span, SpanReader
from rayapp.errors import UserError

# It is all held in memory, and scoring this much takes a GPU hours.
MAX_CHARS = 256 << 20


def read_records(
    files: Sequence[InputFile], reading: ReadOptions, interpret: Callable[[Any], Any] | None = None
) -> Iterator[tuple[InputFile, int, Any]]:
    """Yield each record with its file and line."""
    chars = 0
    too_much = UserError(f"An evaluation takes up to {MAX_CHARS >> 20} MiB of text. Give it a sample.")
    if sum(file.size for file in files) > MAX_CHARS:
        raise too_much
    for file in files:
        if file.format == "megatron":
            raise UserError(f"{file.name} holds Megatron's tokens, and an evaluation reads text.")
        before = chars
        for line, value in SpanReader(Span(file, file.size), replace(reading, may_skip=False), interpret):
            if (chars := chars + 1 + sum(map(len, texts_in(value)))) > MAX_CHARS:
                raise too_much
            yield file, line, value
        if chars == before:
            raise UserError(f"{file.name} holds nothing to evaluate on.")
