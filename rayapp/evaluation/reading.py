"""The files that a model is measured on, through the reader of training data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.records import Reading, Span, SpanReader, texts_in
from rayapp.errors import UserError

# It is all held in memory, and scoring this much takes a GPU hours.
MAX_CHARS = 256 << 20


def records_in(
    patterns: Sequence[str], reading: Reading, interpret: Callable[[Any], Any] | None = None
) -> Iterator[tuple[InputFile, int, Any]]:
    """Each with its file and line."""
    files, chars = find_files(patterns), 0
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
