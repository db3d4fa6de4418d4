"""Finds the files and lines that a row's text came from."""

import functools
from collections.abc import Iterator

import numpy as np

from rayapp import storage
from rayapp.data.order.sources import NumberedRow
from rayapp.data.order.streaming import AnyRow
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Corpus, Slice, in_shards, read_tokens, readable
from rayapp.data.shards.example_rows import read_entries
from rayapp.data.tokenize.encoders import reference


class Origins:
    def __init__(self, corpus: Corpus, tokens_folder: str) -> None:
        self._corpus, self._tokens_folder = corpus, tokens_folder
        self._documents = functools.lru_cache(maxsize=8)(shard_file.read_documents)
        decode = reference(corpus.tokenizer, tokens_folder).decode
        self._line_breaks = functools.cache(lambda token: decode([token]).count("\n"))

    def of(self, row: AnyRow) -> Iterator[str]:
        """`file:line` for each document or example in a training row. In Megatron's files, a line is a sequence."""
        if isinstance(row, NumberedRow):
            for entry in read_entries(row.rows, [row.number], self._tokens_folder)[0]:
                shard = self._corpus.sources[row.source].train[entry["shard"]]
                yield f"{shard.files[entry['file']]}:{shard.lines_before + int(entry['line'])}"
            return
        for part in in_shards(list(row.slices()), self._tokens_folder):
            shard = self._corpus.sources[row.source].train[part.shard]
            if part.files:
                sequence_at = readable(part.files, self._corpus.tokenizer).sequence_at
                sequences = range(sequence_at(part.start), sequence_at(part.end - 1) + 1)
                yield from (f"{shard.files[0]}:{number}" for number in sequences)
                continue
            documents = self._documents(storage.join(self._tokens_folder, shard_file.shard_name(shard.id)))
            first, last = np.searchsorted(documents["start"], [part.start, part.end - 1], side="right") - 1
            for document_start, line, file in documents[first : last + 1].tolist():
                if shard.plain_text[file] and document_start < part.start:
                    line += self._lines_in(part._replace(start=document_start, end=part.start))
                yield f"{shard.files[file]}:{shard.lines_before + line}"

    def _lines_in(self, part: Slice) -> int:
        tokens = read_tokens([part], self._corpus.tokenizer, self._tokens_folder)
        distinct, counts = np.unique(tokens, return_counts=True)
        return int(np.dot(list(map(self._line_breaks, distinct.tolist())), counts))
