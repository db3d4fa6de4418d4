"""Compares two models by their logits on fixed random tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.models.config import context_length

_TOKENS = 32
# Relative to the size of the logits. Merging an adapter changes the order of float32 sums.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


@torch.no_grad()
def sample_logits(model: Any) -> Tensor:
    """Returns the last hidden states if the model has no head."""
    count = min(_TOKENS, context_length(model.config)[1] or _TOKENS)
    ids = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(1, count))
    network = model.eval().get_encoder() if model.config.is_encoder_decoder else model.eval()
    output = network(input_ids=torch.tensor(ids, device=network.device), use_cache=False)
    return output.logits if "logits" in output else output.last_hidden_state


def logits_agree(expected: Tensor, found: Tensor, half_precision: bool) -> bool:
    """In half precision a token may be routed to another expert, so means are compared and not maxima."""
    reduce, tolerance = (torch.mean, _HALF_TOLERANCE) if half_precision else (torch.max, _FLOAT32_TOLERANCE)
    return bool(reduce((expected - found).float().abs()) <= tolerance * reduce(expected.float().abs()))
