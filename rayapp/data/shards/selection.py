"""The selection file: which of a shard's documents are kept, and where their tokens lie. See docs/storage.md."""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.shards import blocks, shard_file

FORMAT = 1
_HEADER = struct.pack("<8sQ", b"RAYAPPSL", FORMAT)
_RUN = np.dtype([("kept", "<u8"), ("start", "<u8")])
"""Neighbouring kept documents: their first token among those kept, and in the shard."""
_OFFSET = np.dtype("<u8")
_PAGE_TOKENS = 4096


@dataclass(frozen=True)
class Selection:
    id: str
    """A hash of the shard's id and of the choice, so that rules that keep the same documents share it."""
    tokens: int
    documents: int
    size: int
    """The bytes of content in its file."""

    @property
    def file(self) -> str:
        return file_name(self.id)

    def is_in(self, stored: dict[str, int]) -> bool:
        return stored.get(self.file) == blocks.stored_bytes(self.size)


def file_name(selection_id: str) -> str:
    return f"{selection_id}.selection"


def write_selection(shard_id: str, lengths: np.ndarray, kept: np.ndarray, tokens_folder: str) -> Selection:
    """`lengths` has the tokens of each of the shard's documents, and `kept` whether it is chosen."""
    lengths = lengths.astype(np.int64)
    own, starts = lengths * kept, np.cumsum(lengths) - lengths
    firsts, tokens = np.flatnonzero(kept & ~np.r_[False, kept[:-1]]), int(own.sum())
    runs = np.zeros(len(firsts) + 1, _RUN)
    runs["kept"], runs["start"][:-1] = np.r_[(np.cumsum(own) - own)[firsts], tokens], starts[firsts]
    # For each page of kept tokens, where the run that it begins in is stored. A row then needs two short reads.
    pages = np.minimum(np.arange(tokens // _PAGE_TOKENS + 2) * _PAGE_TOKENS, max(0, tokens - 1))
    numbers = np.searchsorted(runs["kept"].astype(np.int64), pages, "right") - 1
    offsets = len(_HEADER) + len(pages) * _OFFSET.itemsize + numbers * _RUN.itemsize
    content = _HEADER + offsets.astype(_OFFSET).tobytes() + runs.tobytes() + np.packbits(kept).tobytes()
    selection_id = shard_file.new_id(shard_id, xxhash.xxh3_128_hexdigest(content))
    writer = blocks.BlockWriter(file := io.BytesIO(), file_name(selection_id))
    writer.write(content)
    writer.pad()
    storage.write_bytes(storage.join(tokens_folder, file_name(selection_id)), file.getvalue())
    return Selection(selection_id, tokens, int(kept.sum()), len(content))


def read_kept(selection: Selection, documents: int, tokens_folder: str) -> np.ndarray:
    """Whether each of a shard's documents is kept."""
    (bits,) = blocks.read_checked(
        tokens_folder, [(selection.file, selection.size - (documents + 7) // 8, selection.size)]
    )
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=documents).astype(bool)


def locate(ranges: Sequence[tuple[str, int, int]], tokens_folder: str) -> list[list[tuple[int, int]]]:
    """Find ranges of kept tokens in their shards. Each has a selection's id, a start and an end."""
    places = [
        (
            file_name(selection_id),
            len(_HEADER) + start // _PAGE_TOKENS * _OFFSET.itemsize,
            len(_HEADER) + ((end - 1) // _PAGE_TOKENS + 2) * _OFFSET.itemsize,
        )
        for selection_id, start, end in ranges
    ]
    offsets = (np.frombuffer(one, _OFFSET).tolist() for one in blocks.read_checked(tokens_folder, places))
    places = [
        (name, at[0], at[-1] + 2 * _RUN.itemsize) for (name, *_), at in zip(places, offsets, strict=True)
    ]
    found = []
    for (_, start, end), content in zip(ranges, blocks.read_checked(tokens_folder, places), strict=True):
        kept, starts = np.frombuffer(content, "<i8").reshape(-1, 2).T
        lows, highs, shifts = np.maximum(kept[:-1], start), np.minimum(kept[1:], end), (starts - kept)[:-1]
        used = lows < highs
        found.append(list(zip((lows + shifts)[used].tolist(), (highs + shifts)[used].tolist(), strict=True)))
    return found
