"""The loss of each scored token of some windows."""

from typing import Any

import numpy as np
import torch

from rayapp.evaluation.perplexity import Window
from rayapp.generation.decoding import forward, padded_right
from rayapp.models.positions import ScaledRotary, sparse_attention_top_k

# More run no faster, and their logits fill the memory.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 8192


@torch.inference_mode()
def window_losses(model: Any, batch_size: int, windows: list[Window]) -> list[tuple[int, int, np.ndarray]]:
    """With its document, and the place in that of the first scored token. The longest window comes first."""
    tokens = _CPU_PASS_TOKENS if model.device.type == "cpu" else _GPU_PASS_TOKENS
    alone = len(windows[0].ids) > sparse_attention_top_k(model.config)
    size = 1 if alone else max(1, min(batch_size, tokens // len(windows[0].ids)))
    answers, rotary = [], ScaledRotary(model)
    for start in range(0, len(windows), size):
        some = windows[start : start + size]
        # No token sees the padding that follows it.
        inputs = padded_right([one.ids if alone else one.ids[:-1] for one in some])
        kept = inputs.shape[1] + 1 - min(one.given for one in some)
        with rotary.of(np.broadcast_to([[len(one.ids)] for one in some], inputs.shape)):
            logits_BTV = forward(model, inputs, use_cache=False, logits_to_keep=kept).logits
        skipped = inputs.shape[1] - logits_BTV.shape[1]
        for one, logits_TV in zip(some, logits_BTV, strict=True):
            scored_NV = logits_TV[one.given - 1 - skipped : len(one.ids) - 1 - skipped].float()
            targets_N = torch.tensor(one.ids[one.given :], dtype=torch.long, device=scored_NV.device)
            losses_N = torch.nn.functional.cross_entropy(scored_NV, targets_N, reduction="none")
            answers.append((one.document, one.start + one.given, losses_N.cpu().numpy()))
    return answers
