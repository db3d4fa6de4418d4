"""Whether two models compute the same."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.generation.decoding import forward
from rayapp.models.config import context_length

_TOKENS = 32
# Of the largest logit. Merging an adapter changes the order of float32 sums.
_ROUNDING = 1e-3
_HALVED = 0.1


@torch.no_grad()
def sample_logits(model: Any) -> Tensor:
    """For fixed, random tokens. Of a model without a head, the last hidden states."""
    count = min(_TOKENS, context_length(model.config)[1] or _TOKENS)
    ids = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(1, count))
    network = model.eval().get_encoder() if model.config.is_encoder_decoder else model.eval()
    output = forward(network, ids, use_cache=False)
    return output.logits if "logits" in output else output.last_hidden_state


def logits_agree(expected: Tensor, found: Tensor, halved: bool) -> bool:
    """With weights in 16 bits a token may go to another expert, so then the mean counts."""
    gaps, sizes = (expected - found).float().abs(), expected.float().abs()
    return bool(gaps.mean() <= _HALVED * sizes.mean() if halved else gaps.max() <= _ROUNDING * sizes.max())


def require_same_logits(expected: Tensor, found: Tensor, halved: bool) -> float:
    """Returns the largest difference."""
    gap = float((expected - found).abs().max())
    if not logits_agree(expected, found, halved):
        raise UserError(
            f"Loaded again, the export gives logits that are off by {gap:.3g}, so it was not kept."
        )
    return gap
