"""The decoding loop, and how it picks each token. R: rows, T: positions, V: vocabulary."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rayapp.errors import UserError
from rayapp.generation.decoding import Decoder
from rayapp.generation.request import Sampling
from rayapp.generation.scheduling import Scheduler
from rayapp.runs.activity import mark_progress

# Below it, a logit divided by the temperature may overflow.
_MIN_TEMPERATURE = 1e-20
# Sorting a whole vocabulary takes a CPU as long as a small model's step. Most nuclei lie within so many tokens.
_USUAL_NUCLEUS = 512


class _Row(NamedTuple):
    draws: np.ndarray
    tokens: list[int]


def decode(
    scheduler: Scheduler,
    sampling: Sampling,
    is_done: Callable[[list[int]], bool] | None = None,
    before_forward: Callable[[], object] = lambda: None,
) -> list[np.ndarray]:
    """All the completions of the scheduler's requests, in their order."""
    completions: list[list[list[int]]] = [[] for _ in scheduler.requests]
    rows: list[_Row] = []

    def has_ended(row: _Row) -> bool:
        at_end = row.tokens[-1] in sampling.stop_ids or len(row.tokens) == len(row.draws)
        return at_end or bool(is_done and is_done(row.tokens))

    while True:
        for number in scheduler.admit(len(rows)):
            new = [_Row(draws, []) for draws in scheduler.requests[number].draws()]
            completions[number] = [row.tokens for row in new]
            rows += new
        if not rows:
            return [np.array(tokens, np.int64) for own in completions for tokens in own]
        decoder = scheduler.decoder
        tokens_R = _next_tokens(decoder, np.array([row.draws[len(row.tokens)] for row in rows]), sampling)
        for row, token in zip(rows, tokens_R.tolist(), strict=True):
            row.tokens.append(token)
        kept = _with_gaps_filled(np.array(list(map(has_ended, rows))))
        rows = [rows[index] for index in kept]
        decoder.keep(kept)
        mark_progress()
        if rows:
            before_forward()
            decoder.advance(tokens_R[kept])


def _with_gaps_filled(ended_R: np.ndarray) -> np.ndarray:
    """The rows that go on. The last ones take the places of those that have ended, so few have to move."""
    kept = np.arange(count := len(ended_R) - ended_R.sum())
    kept[ended_R[:count]] = count + np.flatnonzero(~ended_R[count:])
    return kept


def _next_tokens(decoder: Decoder, draws_R: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Pick each row's next token. The filters apply in transformers' order."""
    logits_RV = decoder.logits_RV.float()
    if sampling.repetition_penalty != 1:
        logits_RV = _penalize_repetition(logits_RV, decoder, sampling.repetition_penalty)
    logits_RV = logits_RV[:, : sampling.vocab_size]
    if sampling.refuse_nan and not logits_RV.amax(1).isfinite().all():
        raise UserError("The model gives logits that are no numbers. Its weights are damaged, or overflow.")
    if not sampling.temperature:
        return logits_RV.argmax(1).cpu().numpy()
    logits_RV = logits_RV / max(sampling.temperature, _MIN_TEMPERATURE)
    if sampling.top_k:
        logits_RV = TopKLogitsWarper(sampling.top_k)(None, logits_RV)
    if sampling.top_p < 1:
        logits_RV = _nucleus(logits_RV, sampling.top_p)
    cdf_RV = logits_RV.softmax(1).cumsum_(1)
    points_R1 = torch.from_numpy(draws_R).to(cdf_RV)[:, None] * cdf_RV[:, -1:]
    return torch.searchsorted(cdf_RV, points_R1).clamp_(max=cdf_RV.shape[1] - 1)[:, 0].cpu().numpy()


def _nucleus(logits_RV: Tensor, top_p: float) -> Tensor:
    """Keep each row's likeliest tokens, up to the one with which their probabilities reach `top_p`."""
    top_RK, ids_RK = logits_RV.topk(min(_USUAL_NUCLEUS, logits_RV.shape[1]))
    mass_RK = (top_RK - logits_RV.logsumexp(1, keepdim=True)).exp_().cumsum_(1)
    top_RK[:, 1:].masked_fill_(mass_RK[:, :-1] >= top_p, -torch.inf)
    kept_RV = torch.full_like(logits_RV, -torch.inf).scatter_(1, ids_RK, top_RK)
    if (wider_R := mass_RK[:, -1] < top_p).any():
        kept_RV[wider_R] = TopPLogitsWarper(top_p)(None, logits_RV[wider_R])
    return kept_RV


def _penalize_repetition(logits_RV: Tensor, decoder: Decoder, penalty: float) -> Tensor:
    """Penalize the tokens that each row holds, but not its padding."""
    ids_RT = torch.from_numpy(np.where(decoder.mask_RT, decoder.ids_RT, decoder.ids_RT[:, -1:]))
    seen_RT = logits_RV.gather(1, ids_RT := ids_RT.to(logits_RV.device))
    return logits_RV.scatter(1, ids_RT, torch.where(seen_RT < 0, seen_RT * penalty, seen_RT / penalty))
