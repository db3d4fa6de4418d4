"""Per-token losses of windows of tokens."""

from typing import Any

import numpy as np
import torch

from rayapp.evaluation.task import Window
from rayapp.generation.decoding import forward, padded_right
from rayapp.models.positions import ScaledRotary, sparse_attention_top_k

# Larger batches run no faster, and their logits fill the memory.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 8192


@torch.inference_mode()
def window_losses(model: Any, batch_size: int, windows: list[Window]) -> list[tuple[int, int, np.ndarray]]:
    """Each window's document, the position of its first scored token, and its losses. Give the longest first."""
    tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    alone = len(windows[0].ids) > sparse_attention_top_k(model.config)
    size = 1 if alone else max(1, min(batch_size, tokens // len(windows[0].ids)))
    outputs, rotary = [], ScaledRotary(model)
    for start in range(0, len(windows), size):
        batch = windows[start : start + size]
        # No token sees the padding that follows it.
        inputs = padded_right([one.ids if alone else one.ids[:-1] for one in batch])
        kept = inputs.shape[1] + 1 - min(one.context_tokens for one in batch)
        with rotary.of(np.broadcast_to([[len(one.ids)] for one in batch], inputs.shape)):
            logits_BTV = forward(model, inputs, use_cache=False, logits_to_keep=kept).logits
        skipped = inputs.shape[1] - logits_BTV.shape[1]
        for one, logits_TV in zip(batch, logits_BTV, strict=True):
            scored_NV = logits_TV[one.context_tokens - 1 - skipped : len(one.ids) - 1 - skipped].float()
            targets_N = torch.tensor(one.ids[one.context_tokens :], dtype=torch.long, device=scored_NV.device)
            losses_N = torch.nn.functional.cross_entropy(scored_NV, targets_N, reduction="none")
            outputs.append((one.document, one.start + one.context_tokens, losses_N.cpu().numpy()))
    return outputs
