"""The decoding loop, and how it picks each token. R: rows, T: positions, V: vocabulary."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rayapp.generation.decoding import Decoder, padded_right
from rayapp.generation.request import Sampling
from rayapp.runs.activity import mark_progress

# Below it, a logit divided by the temperature may overflow.
_MIN_TEMPERATURE = 1e-20


def decode(
    decoder: Decoder,
    draws: Sequence[np.ndarray],
    sampling: Sampling,
    is_done: Callable[[list[int]], bool] | None = None,
    before_forward: Callable[[], object] = lambda: None,
) -> list[np.ndarray]:
    """Complete each row of the decoder. Its `draws` hold a number in [0, 1) for each token that it may get."""
    draws_RT, lengths_R = padded_right(draws), np.array(list(map(len, draws)))
    tokens_RT, active = np.zeros(draws_RT.shape, np.int64), np.arange(len(draws))
    for length in range(1, draws_RT.shape[1] + 1):
        tokens = tokens_RT[active, length - 1] = _next_tokens(decoder, draws_RT[active, length - 1], sampling)
        done = np.isin(tokens, sampling.stop_ids) | (lengths_R[active] == length)
        if is_done:
            done |= [is_done(row) for row in tokens_RT[active, :length].tolist()]
        lengths_R[active[done]], active = length, active[~done]
        if done.all():
            break
        decoder.keep(np.flatnonzero(~done))
        before_forward()
        mark_progress()
        decoder.advance(tokens[~done])
    return [row[:length] for row, length in zip(tokens_RT, lengths_R, strict=True)]


def _next_tokens(decoder: Decoder, draws_R: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Pick each row's next token. The filters apply in transformers' order."""
    logits_RV = decoder.logits_RV.float()
    if sampling.repetition_penalty != 1:
        logits_RV = _penalize_repetition(logits_RV, decoder, sampling.repetition_penalty)
    logits_RV = logits_RV[:, : sampling.vocab_size]
    if not sampling.temperature:
        return logits_RV.argmax(1).cpu().numpy()
    logits_RV = logits_RV / max(sampling.temperature, _MIN_TEMPERATURE)
    if sampling.top_k:
        logits_RV = TopKLogitsWarper(sampling.top_k)(None, logits_RV)
    if sampling.top_p < 1:
        logits_RV = TopPLogitsWarper(sampling.top_p)(None, logits_RV)
    cdf_RV = logits_RV.softmax(1).cumsum_(1)
    points_R1 = torch.from_numpy(draws_R).to(cdf_RV)[:, None] * cdf_RV[:, -1:]
    return torch.searchsorted(cdf_RV, points_R1).clamp_(max=cdf_RV.shape[1] - 1)[:, 0].cpu().numpy()


def _penalize_repetition(logits_RV: Tensor, decoder: Decoder, penalty: float) -> Tensor:
    """Penalize the tokens that each row holds, but not its padding."""
    ids_RT = torch.from_numpy(np.where(decoder.mask_RT, decoder.ids_RT, decoder.ids_RT[:, -1:]))
    seen_RT = logits_RV.gather(1, ids_RT := ids_RT.to(logits_RV.device))
    return logits_RV.scatter(1, ids_RT, torch.where(seen_RT < 0, seen_RT * penalty, seen_RT / penalty))
