"""Several completions of each prompt, from random numbers that are given. R: completions still growing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.models.decoding import Decoder


def sample_groups(
    model: Any,
    prompts: list[np.ndarray],
    draws: list[np.ndarray],
    stop_ids: tuple[int, ...],
    temperature: float,
    anyone: Callable[[bool], bool] = bool,
) -> list[list[np.ndarray]]:
    """A prompt's `draws` hold a number in [0, 1) for each token of each of its completions.

    A completion includes its stop token. `anyone` says whether any worker that shares the model goes on.
    """
    draws_RT = np.concatenate(draws) if prompts else np.zeros((1, 1))
    size, limit = len(draws_RT) // max(1, len(prompts)), draws_RT.shape[1]
    decoder = Decoder(model, prompts or [np.zeros(1, np.int64)])
    decoder.keep(np.arange(len(draws_RT)) // size)  # Each prompt was computed once.
    tokens, lengths = np.zeros(draws_RT.shape, np.int64), np.zeros(len(draws_RT), np.int64)
    growing = np.arange(len(draws_RT))
    for position in range(limit):
        chosen = choose(decoder.logits_RV, draws_RT[growing, position], temperature)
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


def choose(logits_RV: Tensor, draws_R: np.ndarray, temperature: float) -> np.ndarray:
    below_RV = (logits_RV.float() / temperature).softmax(1).cumsum_(1)
    points_R1 = torch.from_numpy(draws_R).to(below_RV)[:, None] * below_RV[:, -1:]
    chosen_R1 = torch.searchsorted(below_RV, points_R1).clamp_(max=below_RV.shape[1] - 1)
    return chosen_R1[:, 0].cpu().numpy()
