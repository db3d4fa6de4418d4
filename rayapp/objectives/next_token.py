"""Pretraining: predict each trained token of full rows from those before it."""

import numpy as np
from torch import Tensor

from rayapp.data.batches import Batch
from rayapp.objectives.base import Objective, Passes, Work


class NextToken(Objective):
    def plan(self, batch: Batch, step: int | None, passes: Passes) -> Work:
        peers = passes.peers
        most_rows = -(-passes.batch_size // peers.size) if step else max(peers.from_each(len(batch)))
        parts = [batch.part(start, start + passes.rows) for start in range(0, most_rows, passes.rows)]
        return Work(parts, batch.loss_terms, batch.tokens)

    def forward(self, batch: Batch) -> Tensor:
        inputs = {"input_ids": batch.input_ids_BT}
        if batch.position_ids_BT is not None:
            inputs["position_ids"] = batch.position_ids_BT
        # Found on the host: selecting by a mask would make a GPU wait.
        return self._next_token_loss(inputs, np.flatnonzero(batch.trained_BT))
