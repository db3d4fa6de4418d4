"""Runs a model on sequences of any lengths, each as if it were alone. R: rows, S: sequences, N: trained tokens."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.sequences import TokenSequence
from rayapp.models.positions import sparse_attention_top_k
from rayapp.objectives import model_checks
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.packing import Inputs, assign_rows, pack_inputs
from rayapp.objectives.shared_prefixes import with_shared_prefixes
from rayapp.recipe.data import Resets

_SEGMENTED_WIDTH = 4096
_MAX_OVERRUN = 1.125
_PLACEHOLDER = TokenSequence(np.zeros(2, np.int64), np.zeros(2, bool))
_ALIKE = [TokenSequence.continuing(np.arange(1, 4), np.array(ids)) for ids in ([4, 5, 6], [7, 8], [4, 9, 1])]


class Layout(NamedTuple):
    inputs: Inputs
    starts_S: np.ndarray
    """Where each sequence starts. This and `trained_N` count through all rows."""
    trained_N: np.ndarray
    lengths_S: np.ndarray


def unpacked(rows: Sequence[ExampleRow]) -> list[ExampleRow]:
    """A row for each sequence."""
    return [ExampleRow([sequence], source=row.source) for row in rows for sequence in row.sequences]


class SequenceObjective(LanguageObjective):
    """Repacks a step's sequences into micro-batches. That changes the speed, and never the loss."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, settings: Any = None) -> None:
        super().__init__(model, dtype, settings)
        self.packs = False
        """Whether the model keeps the sequences of one row apart. If not, each gets a row."""
        self.shares_prefixes = False
        """Whether `token_log_probs` computes what sequences begin with alike only once."""
        self.unbatched = sparse_attention_top_k(model.config) < sys.maxsize
        self._forwards_per_row = 1

    def token_log_probs(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> Tensor:
        """The log-probabilities of the trained tokens, sequence after sequence."""
        return self._run_packed(sequences, lambda one: self._layout_log_probs(one, temperature))

    def log_probs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Each sequence's summed log-probability. It is float64, since losses take differences of these sums."""
        return self.sum_by_sequence(sequences, self.token_log_probs(sequences))

    def sum_by_sequence(self, sequences: Sequence[TokenSequence], values_N: Tensor) -> Tensor:
        values_N = values_N.double()
        return values_N.new_zeros(len(sequences)).index_add(0, self.owners(sequences), values_N)

    def owners(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The number of each trained token's sequence."""
        return self.for_each_token(sequences, range(len(sequences))).long()

    def for_each_token(self, sequences: Sequence[TokenSequence], values: Sequence[float]) -> Tensor:
        """Repeats each sequence's value for each of its trained tokens."""
        counts = np.array([sequence.trained.sum() for sequence in sequences], np.int64)
        return self.tensor(np.repeat(np.asarray(values, np.float64), counts))

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values, np.float64), device=self.model.device)

    def parts(
        self, first_row: int, rows: Sequence[ExampleRow], micro_batching: MicroBatching, at_least: int = 1
    ) -> list[ExampleBatch]:
        """Groups rows into micro-batches, and adds empty ones until every worker has the same number."""
        groups: list[list[ExampleRow]] = []
        workers, tokens, width = micro_batching.workers, 0, 0
        for row in rows if self.packs else sorted(rows, key=lambda row: -max(map(len, row.sequences))):
            more = sum(map(len, row.sequences)) if self.packs else width * len(row.sequences)
            if not groups or tokens + more > micro_batching.tokens:
                groups.append([])
                tokens, width = 0, max(map(len, row.sequences))
                more = more if self.packs else width * len(row.sequences)
            groups[-1].append(row)
            tokens += more
        groups = [some for group in groups for some in self._split_to_fit(group, micro_batching.tokens)]
        if self.unbatched:  # Under FSDP, an empty micro-batch needs as many forward passes as a full one.
            groups = [[row] for row in rows]
            self._forwards_per_row = max(1, *workers.all_gather_int(len(rows[0].sequences) if rows else 0))
        groups += [[]] * (max(at_least, *workers.all_gather_int(len(groups))) - len(groups))
        # The number seeds dropout, so no two micro-batches of a step share one.
        return [ExampleBatch((first_row << 20) + number, group) for number, group in enumerate(groups)]

    def lay_out(self, sequences: Sequence[TokenSequence]) -> Layout:
        placed = sequences or [_PLACEHOLDER]
        lengths_S = np.array(list(map(len, placed)))
        inputs, starts = pack_inputs([one.ids for one in placed], self._rows_of(lengths_S), self.segmented)
        inputs = inputs._replace(real_BT=inputs.real_BT & bool(sequences))
        trained = [start + np.flatnonzero(one.trained) for start, one in zip(starts, placed, strict=True)]
        return Layout(inputs, starts[: len(sequences)], np.concatenate(trained), lengths_S[: len(sequences)])

    def _add_row_losses(self, part: ExampleBatch, losses_R: Tensor) -> None:
        self._add_by_source(losses_R, [row.source for row in part.rows], [1] * len(part))

    def _add_token_losses(self, part: ExampleBatch, losses_N: Tensor) -> None:
        counts = (sum(int(one.trained.sum()) for one in row.sequences) for row in part.rows)
        self._add_by_source(losses_N, [row.source for row in part.rows], counts)

    def _layout_log_probs(self, layout: Layout, temperature: float) -> Tensor:
        inputs, starts_S, trained_N, lengths_S = layout
        # Experts' loads count tokens, and scaled rotary frequencies depend on the whole sequence's length.
        may_share = not self.balancer and 0 < lengths_S.max(initial=0) <= self._rotary.short_length
        if self.shares_prefixes and may_share:
            distinct = with_shared_prefixes(inputs, starts_S, lengths_S)
            if distinct.shared and distinct.ids_BT.size <= self.max_packed_length:
                after_N = distinct.shared.place_N[trained_N - 1] + 1
                return self._log_probs(distinct, after_N, temperature, inputs.ids_BT.ravel()[trained_N])
        return self._log_probs(inputs, trained_N, temperature)

    def _try_sharing_prefixes(self) -> None:
        """A layer that mixes neighbouring tokens, or gives attention more than a mask, cannot share them."""
        if not self.segmented:
            return
        whole_N, self.shares_prefixes = self.token_log_probs(_ALIKE), True
        try:
            self.shares_prefixes = model_checks.agree_when_moved(whole_N, self.token_log_probs(_ALIKE))
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError):
            self.shares_prefixes = False

    def _run_packed(self, sequences: Sequence[TokenSequence], run: Callable[[Layout], Tensor]) -> Tensor:
        if not self.unbatched:
            return run(self.lay_out(sequences))
        each = [[one] for one in sequences] or [[]] * self._forwards_per_row
        return torch.cat([run(self.lay_out(some)) for some in each])

    def _rows_of(self, lengths_S: np.ndarray) -> np.ndarray:
        capacity = min(max(lengths_S.max(), _SEGMENTED_WIDTH * self.segmented), self.max_packed_length)
        return assign_rows(lengths_S, capacity) if self.packs else np.arange(len(lengths_S))

    def _split_to_fit(self, rows: list[ExampleRow], tokens: int) -> list[list[ExampleRow]]:
        """Halves a micro-batch, by length, for as long as padding takes it well over its size."""
        lengths_S = np.array([len(sequence) for row in rows for sequence in row.sequences])
        filled = np.bincount(self._rows_of(lengths_S), lengths_S)
        if len(rows) == 1 or len(filled) * filled.max() <= _MAX_OVERRUN * tokens:
            return [rows]
        rows, half = sorted(rows, key=lambda row: max(map(len, row.sequences))), len(rows) // 2
        return self._split_to_fit(rows[:half], tokens) + self._split_to_fit(rows[half:], tokens)

    def _spans_agree(self, resets: Resets) -> bool:
        return super()._spans_agree(resets._replace(attention=True))

    def _check_packing(self, resets: Resets, segments: bool) -> None:
        if self.unbatched:
            return
        self.segmented = segments and self._try_segments(restarting=True)
        self.packs = self.segmented or model_checks.isolates_documents(self.network)
