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
    positions_B1T1, text = positions_BT[:, None, :, None], model.config.get_text_config()
    dtype = model.get_input_embeddings().weight.dtype

    def mask(layer_type: str) -> Tensor:
        """It replaces the model's own, so it holds any window too."""
        reach = positions_B1T1
        if layer_type == "sliding_attention":
            reach = reach.clamp(max=text.sliding_window - 1)
        elif layer_type == "chunked_attention":
            reach = reach % text.attention_chunk_size
        return ((back_TT < 0) | (back_TT > reach)).to(dtype) * torch.finfo(torch.bfloat16).min

    windowed = getattr(text, "sliding_window", None)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention" if windowed else "full_attention"])
    return {"attention_mask": {kind: mask(kind) for kind in kinds} if len(kinds) > 1 else mask(*kinds)}
