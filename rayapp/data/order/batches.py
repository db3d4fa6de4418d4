"""Rows as arrays: what one worker consumes in one step. B: rows, T: tokens per row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from rayapp import storage
from rayapp.data.order.streaming import order_of
from rayapp.data.shards.caching import RemoteTokens
from rayapp.data.shards.corpus import Corpus, read_tokens
from rayapp.recipe import Recipe
from rayapp.recipe.data import Resets

HASH_MODULUS = 1 << 64
NO_PAD = -1


class WorkerBatch(Protocol):
    """A worker's rows of one step, in the form that the objective takes."""

    @property
    def first_row(self) -> int: ...

    def row_hash_sum(self) -> int: ...


@dataclass(frozen=True)
class Batch:
    first_row: int
    """Position of its first row among the rows of all workers."""
    input_ids_BT: np.ndarray
    trained_BT: np.ndarray
    """Whether the token is predicted from those before it."""
    lengths_B: np.ndarray
    """Tokens before the padding."""
    position_ids_BT: np.ndarray | None = None
    """Positions that restart at each document. Set if the positions or the attention are reset."""
    resets: Resets = Resets(True, True, True)
    extra_tokens: int = 0
    """The number of tokens at the end of each row that are predicted, but not given to the model."""
    sources: Sequence[str] = ()
    """Each row's source. It is no part of the hash."""

    def __len__(self) -> int:
        return len(self.input_ids_BT)

    @property
    def tokens(self) -> int:
        return int(self.lengths_B.sum())

    @property
    def loss_terms(self) -> int:
        return int(self.trained_BT.sum())

    def part(self, start: int, end: int) -> "Batch":
        """A micro-batch. Past the last row it is one short row without loss, so that workers keep in step."""
        if start >= len(self):
            blank = np.zeros((1, min(8, self.input_ids_BT.shape[1])), np.int64)
            return Batch(self.first_row + start, blank, blank.astype(bool), np.zeros(1, np.int64))
        rows = slice(start, end)
        ids_BT, trained_BT, lengths_B = self.input_ids_BT[rows], self.trained_BT[rows], self.lengths_B[rows]
        positions_BT = None if self.position_ids_BT is None else self.position_ids_BT[rows]
        arrays = ids_BT, trained_BT, lengths_B, positions_BT
        return Batch(self.first_row + start, *arrays, self.resets, self.extra_tokens, self.sources[rows])

    def row_hash_sum(self) -> int:
        """The sum of the rows' hashes. It adds up over workers to one number however the rows are divided."""
        rows = zip(self.input_ids_BT.astype("<u4"), self.trained_BT, strict=True)
        contents = enumerate((ids.tobytes() + trained.tobytes() for ids, trained in rows), self.first_row)
        return sum(xxhash.xxh3_64_intdigest(one, seed=position) for position, one in contents) % HASH_MODULUS


def format_hash(row_hash_sum: int) -> str:
    return f"{row_hash_sum % HASH_MODULUS:016x}"


def worker_slice(rows: int, rank: int, workers: int) -> range:
    """A worker's contiguous slice. Slices differ by at most one row, and may be empty."""
    return range(rows * rank // workers, rows * (rank + 1) // workers)


class BatchReader:
    """Reads any worker's slice of any step, with no state between steps."""

    def __init__(self, recipe: Recipe, corpus: Corpus, tokens_folder: str) -> None:
        self.order, self.tokenizer = order_of(recipe, corpus), corpus.tokenizer
        self.rows = self.order.opened(tokens_folder)
        parts = (part for one in corpus.sources.values() for part in (one.train, one.validation))
        self.files_in_place = [f"{part[0].prefix}.bin" for part in parts if part and part[0].dtype]
        """Some of Megatron's token files, for checking that another node sees them."""
        self._recipe, self.tokens_folder = recipe, tokens_folder
        self._remote = RemoteTokens.of(recipe, corpus, tokens_folder)
        self._cache: storage.ChunkCache | None = None
        self.example_rows = {name: source.rows for name, source in corpus.sources.items() if source.rows}

    def use_cache(self, steps_taken: int, workers: int) -> None:
        """Call it on a training worker. From then on, what lies in a store is read through the node's cache."""
        rows_left = self.order.total_rows * (1 - steps_taken / self.order.steps)
        self._cache = self._remote.open_cache(self._recipe, rows_left, workers)

    def read_steps(self, steps: range, rank: int = 0, workers: int = 1) -> list[Any]:
        return self._cached(lambda: self._read_steps(steps, rank, workers))

    def read_validation(self, rank: int = 0, workers: int = 1) -> dict[str, Any]:
        """A worker's slice of the scored rows of each source that holds any out."""
        return self._cached(lambda: self._read_validation(rank, workers))

    def _cached(self, read: Callable[[], Any]) -> Any:
        return self._cache.serve(read) if self._cache else read()

    def _read_steps(self, steps: range, rank: int, workers: int) -> list[Any]:
        shares = {step: worker_slice(len(self.order.batches.rows_of(step)), rank, workers) for step in steps}
        return list(
            self._read([(share.start, self.rows.rows(step, share)) for step, share in shares.items()])
        )

    def _read_validation(self, rank: int, workers: int) -> dict[str, Any]:
        groups = {}
        for name, source in self.order.sources.items():
            if rows := min(source.validation_rows, self._recipe.train.eval_rows):
                share = worker_slice(rows, rank, workers)
                groups[name] = share.start, self.rows.validation(name, share)
        return dict(zip(groups, self._read(list(groups.values())), strict=True))

    def _read(self, groups: Sequence[tuple[int, Sequence[Any]]]) -> Iterator[Any]:
        slices = [part for _, rows in groups for row in rows for part in row.slices()]
        tokens = read_tokens(slices, self.tokenizer, self.tokens_folder)
        for first_row, rows in groups:
            lengths_B = np.array([row.length for row in rows], np.int64)
            own, tokens = np.split(tokens, [lengths_B.sum()])
            yield self._assemble(first_row, own, lengths_B, [row.source for row in rows])

    def _assemble(
        self, first_row: int, tokens: np.ndarray, lengths_B: np.ndarray, sources: list[str]
    ) -> Batch:
        data, tokenizer = self._recipe.data, self.tokenizer
        resets, extra, pad_id = data.resets, data.extra_tokens, None
        if data.order == "megatron":
            others = [tokenizer.end_id, tokenizer.bos_id]
            pad_id = usable_pad(tokenizer.pad_id, others, data.allow_ambiguous_pad_tokens)
        ids_BT, trained_BT, positions_BT = mask(
            tokens, lengths_B, data.sequence_length + extra, tokenizer.end_id, pad_id, resets.loss
        )
        restarted_BT = positions_BT if resets.positions or resets.attention else None
        ids_BT = ids_BT.astype(tokens.dtype)
        return Batch(first_row, ids_BT, trained_BT, lengths_B - extra, restarted_BT, resets, extra, sources)


def mask(
    tokens: np.ndarray, lengths_B: np.ndarray, width: int, end_id: int, pad_id: int | None, mask_eod: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pad rows that lie end to end. Return their ids, which are trained, and their positions in documents.

    A `pad_id` is Megatron's: it is never trained, and is replaced by 0.
    """
    column_T = np.arange(width, dtype=np.int32)
    is_token_BT = column_T < lengths_B[:, None]
    ids_BT = np.full(is_token_BT.shape, end_id if pad_id is None else pad_id, np.int64)
    ids_BT[is_token_BT] = tokens
    follows_end_BT = np.roll(ids_BT == end_id, 1, axis=1)
    positions_BT = column_T - np.maximum.accumulate(np.where(follows_end_BT, column_T, 0), axis=1)
    if pad_id is not None:
        is_token_BT = ids_BT != pad_id
        ids_BT *= is_token_BT
    return ids_BT, is_token_BT & ((positions_BT if mask_eod else column_T) > 0), positions_BT


def usable_pad(pad_id: int | None, other_ids: list[int | None], allow_ambiguous: bool) -> int:
    return NO_PAD if pad_id is None or (pad_id in other_ids and not allow_ambiguous) else pad_id
