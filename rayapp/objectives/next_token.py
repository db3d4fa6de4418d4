"""Pretraining: predict each trained token of full rows from those before it."""

import numpy as np
from torch import Tensor

from rayapp.data.batches import Batch
from rayapp.objectives.base import Passes, Work
from rayapp.objectives.language import Inputs, LanguageObjective
from rayapp.objectives.resets import resetting_inputs
from rayapp.recipe.schema import Resets


class NextToken(LanguageObjective):
    def plan(self, batch: Batch, step: int | None, passes: Passes) -> Work:
        peers = passes.peers
        most_rows = -(-passes.batch_size // peers.size) if step else max(peers.from_each(len(batch)))
        parts = [batch.part(start, start + passes.rows) for start in range(0, most_rows, passes.rows)]
        return Work(parts, batch.loss_terms, batch.tokens)

    def forward(self, batch: Batch) -> Tensor:
        given = batch.input_ids_BT.shape[1] - batch.extra_tokens
        inputs = Inputs(batch.input_ids_BT[:, :given], np.arange(given) < batch.lengths_B[:, None], {})
        if batch.position_ids_BT is not None:
            inputs = self._with_resets(inputs, batch.position_ids_BT[:, :given], batch.resets)
        # Found on the host: selecting by a mask would make a GPU wait.
        rows_N, columns_N = np.nonzero(batch.trained_BT)
        return self._next_token_loss(
            inputs, rows_N * given + columns_N, batch.input_ids_BT[rows_N, columns_N]
        )

    def _with_resets(self, inputs: Inputs, positions_BT: np.ndarray, resets: Resets) -> Inputs:
        if not self.segmented:
            return inputs._replace(
                options=resetting_inputs(self.model, self._on_device(positions_BT), resets)
            )
        starts = np.flatnonzero(positions_BT == 0)
        return inputs._replace(
            options={"position_ids": positions_BT} if resets.positions else {},
            segments=np.diff(starts, append=positions_BT.size).tolist(),
        )
