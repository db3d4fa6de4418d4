"""Pretraining: predict each trained token of full rows from those before it."""

import numpy as np
from torch import Tensor

from rayapp.data.batches import Batch
from rayapp.objectives.base import Objective, Passes, Work
from rayapp.objectives.resets import resetting_inputs


class NextToken(Objective):
    def plan(self, batch: Batch, step: int | None, passes: Passes) -> Work:
        peers = passes.peers
        most_rows = -(-passes.batch_size // peers.size) if step else max(peers.from_each(len(batch)))
        parts = [batch.part(start, start + passes.rows) for start in range(0, most_rows, passes.rows)]
        return Work(parts, batch.loss_terms, batch.tokens)

    def forward(self, batch: Batch) -> Tensor:
        given = batch.input_ids_BT.shape[1] - batch.extra_tokens
        inputs = {"input_ids": batch.input_ids_BT[:, :given]}
        if batch.position_ids_BT is not None:
            inputs |= resetting_inputs(
                self.model, self._on_device(batch.position_ids_BT[:, :given]), batch.resets
            )
        # Found on the host: selecting by a mask would make a GPU wait.
        rows_N, columns_N = np.nonzero(batch.trained_BT)
        return self._next_token_loss(
            inputs, rows_N * given + columns_N, batch.input_ids_BT[rows_N, columns_N]
        )
