"""Pretraining: predict each trained token of full rows from those before it."""

import numpy as np
from torch import Tensor

from rayapp.data.order.batches import Batch
from rayapp.objectives.base import MicroBatching, StepPlan
from rayapp.objectives.language import LanguageObjective
from rayapp.objectives.packing import Inputs, assign_rows, pack_inputs, reset_arguments
from rayapp.recipe.data import Resets


class NextToken(LanguageObjective):
    def plan(self, batch: Batch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        workers, size = micro_batching.workers, micro_batching.rows
        # The most rows that any worker has, so that all get the same number of micro-batches.
        share = -(-micro_batching.batch_size // workers.size)
        rows = share if step else max(workers.all_gather_int(len(batch)))
        parts = [batch.part(start, start + size) for start in range(0, rows, size)]
        return StepPlan(parts, batch.loss_terms, batch.tokens)

    def forward(self, batch: Batch) -> Tensor:
        given = batch.input_ids_BT.shape[1] - batch.extra_tokens
        ids_BT, lengths_B1 = batch.input_ids_BT[:, :given], np.minimum(batch.lengths_B, given)[:, None]
        inputs = Inputs(ids_BT, np.arange(given) < lengths_B1, np.broadcast_to(lengths_B1, ids_BT.shape), {})
        # Found on the host: selecting by a mask would make a GPU wait.
        rows_N, columns_N = np.nonzero(batch.trained_BT)
        trained_N = rows_N * given + columns_N
        if batch.position_ids_BT is not None:
            positions_BT, resets = batch.position_ids_BT[:, :given], batch.resets
            if resets.positions and resets.attention and given > self.max_packed_length:
                inputs, places = self._repack(inputs, positions_BT)
                trained_N = places[trained_N - 1] + 1
            else:
                inputs = self._with_resets(inputs, positions_BT, resets)
        loss, losses_N = self._next_token_loss(inputs, trained_N, batch.input_ids_BT[rows_N, columns_N])
        self._add_by_source(losses_N, batch.sources, batch.trained_BT.sum(1))
        return loss

    def _with_resets(self, inputs: Inputs, positions_BT: np.ndarray, resets: Resets) -> Inputs:
        starts_S = np.flatnonzero(positions_BT == 0)
        sizes_S = np.diff(starts_S, append=positions_BT.size)
        if resets.positions:
            real_S = np.add.reduceat(inputs.real_BT.ravel(), starts_S, dtype=np.int64)
            lengths_BT = np.repeat(real_S, sizes_S).reshape(positions_BT.shape)
            if not resets.attention:  # The row is one sequence.
                lengths_BT[:] = lengths_BT.max(1, keepdims=True)
            inputs = inputs._replace(lengths_BT=lengths_BT)
        if self.split.context.size > 1 and not resets.attention:  # Spans take no mask.
            return inputs._replace(options={"position_ids": positions_BT})
        if not self.segmented:
            return inputs._replace(options=reset_arguments(self.model, self._on_device(positions_BT), resets))
        return inputs._replace(
            options={"position_ids": positions_BT} if resets.positions else {}, segments=sizes_S.tolist()
        )

    def _repack(self, inputs: Inputs, positions_BT: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """Packs the documents into narrower rows. Also returns each token's new index."""
        real = inputs.real_BT.ravel() | (np.arange(positions_BT.size) == 0)  # At least one token.
        starts_S = np.flatnonzero(positions_BT.ravel()[real] == 0)
        documents = np.split(inputs.ids_BT.ravel()[real], starts_S[1:])
        lengths_S = np.array(list(map(len, documents)))
        row_S = assign_rows(lengths_S, self.max_packed_length)
        moved, places_S = pack_inputs(documents, row_S, self.segmented)
        places = np.zeros(positions_BT.size, np.int64)
        places[real] = np.repeat(places_S - starts_S, lengths_S) + np.arange(lengths_S.sum())
        return moved._replace(real_BT=moved.real_BT & inputs.real_BT.any()), places
