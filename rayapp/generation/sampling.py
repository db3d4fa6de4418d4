"""Completions of prompts, from random numbers that are given. R: completions still growing.

Every verb draws its tokens here, and nothing that a model's folder stores has a say.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rayapp.generation.decoding import Decoder

# Below it, a logit divided by the temperature may overflow.
_LEAST_TEMPERATURE = 1e-20


class Filters(NamedTuple):
    known: int | None = None
    """The tokenizer's size. A model's vocabulary may be padded beyond it."""
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


_UNFILTERED = Filters()


def sample_groups(
    model: Any,
    prompts: Sequence[np.ndarray],
    draws: Sequence[np.ndarray],
    stop_ids: tuple[int, ...],
    temperature: float,
    anyone: Callable[[bool], bool] = bool,
    filters: Filters = _UNFILTERED,
) -> list[list[np.ndarray]]:
    """A prompt's `draws` hold a number in [0, 1) for each token of each of its completions.

    A completion includes its stop token. `anyone` says whether any worker that shares the model goes on.
    Several prompts are padded, so they must be within the model's `padded_columns`.
    """
    draws_RT = np.concatenate(draws) if prompts else np.zeros((1, 1))
    size, limit = len(draws_RT) // max(1, len(prompts)), draws_RT.shape[1]
    decoder = Decoder(model, prompts or [np.zeros(1, np.int64)])
    decoder.keep(np.arange(len(draws_RT)) // size)  # Each prompt was computed once.
    tokens, lengths = np.zeros(draws_RT.shape, np.int64), np.zeros(len(draws_RT), np.int64)
    growing = np.arange(len(draws_RT))
    for position in range(limit):
        chosen = choose(decoder, draws_RT[growing, position], temperature, filters)
        tokens[growing, position], lengths[growing] = chosen, position + 1
        goes_on = ~np.isin(chosen, stop_ids)
        if position + 1 == limit or not goes_on.any():
            break
        if not goes_on.all():
            growing, chosen = growing[goes_on], chosen[goes_on]
            decoder.keep(np.flatnonzero(goes_on))
        anyone(True)
        decoder.advance(chosen)
    while anyone(False):  # The others' passes need this worker's part of the weights.
        Decoder(model, [np.zeros(1, np.int64)])
    completions = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    return [completions[start : start + size] for start in range(0, size * len(prompts), size)]


def choose(decoder: Decoder, draws_R: np.ndarray, temperature: float, filters: Filters) -> np.ndarray:
    """Each row's next token. The filters apply in transformers' order. A temperature of 0 takes the likeliest."""
    logits_RV = decoder.logits_RV.float()
    if filters.repetition_penalty != 1:
        logits_RV = _penalized(logits_RV, decoder, filters.repetition_penalty)
    logits_RV = logits_RV[:, : filters.known]
    if not temperature:
        return logits_RV.argmax(1).cpu().numpy()
    logits_RV = logits_RV / max(temperature, _LEAST_TEMPERATURE)
    if filters.top_k:
        logits_RV = TopKLogitsWarper(filters.top_k)(None, logits_RV)
    if filters.top_p < 1:
        logits_RV = TopPLogitsWarper(filters.top_p)(None, logits_RV)
    below_RV = logits_RV.softmax(1).cumsum_(1)
    points_R1 = torch.from_numpy(draws_R).to(below_RV)[:, None] * below_RV[:, -1:]
    chosen_R1 = torch.searchsorted(below_RV, points_R1).clamp_(max=below_RV.shape[1] - 1)
    return chosen_R1[:, 0].cpu().numpy()


def _penalized(logits_RV: Tensor, decoder: Decoder, penalty: float) -> Tensor:
    """Of the tokens that a row holds, its padding aside."""
    ids_RT = torch.from_numpy(np.where(decoder.real_RT, decoder.ids_RT, decoder.ids_RT[:, -1:]))
    seen_RT = logits_RV.gather(1, ids_RT := ids_RT.to(logits_RV.device))
    return logits_RV.scatter(1, ids_RT, torch.where(seen_RT < 0, seen_RT * penalty, seen_RT / penalty))
