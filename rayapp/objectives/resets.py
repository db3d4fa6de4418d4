"""The inputs that make a model restart its positions, its attention or both at each document in a row."""

from typing import Any

import torch
from torch import Tensor

from rayapp.recipe.schema import Resets


def resetting_inputs(model: Any, positions_BT: Tensor, resets: Resets) -> dict[str, Any]:
    """`positions_BT` restart at each document."""
    if resets.positions:
        # Given no mask, transformers ends the attention wherever the positions restart.
        whole = {} if resets.attention else {"attention_mask": torch.ones_like(positions_BT)}
        return {"position_ids": positions_BT} | whole
    column_T = torch.arange(positions_BT.shape[1], device=positions_BT.device)
    back_TT = column_T[:, None] - column_T
    hidden_B1TT = (back_TT < 0) | (back_TT > positions_BT[:, None, :, None])
    dtype = model.get_input_embeddings().weight.dtype
    return {"attention_mask": hidden_B1TT.to(dtype) * torch.finfo(torch.bfloat16).min}
