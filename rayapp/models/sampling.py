"""Several completions of each prompt, from random numbers that are given. R: completions still growing."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.errors import UserError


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
    decoder = _Decoder(model, prompts or [np.zeros(1, np.int64)])
    decoder.keep(np.arange(len(draws_RT)) // size)  # Each prompt was computed once.
    tokens, lengths = np.zeros(draws_RT.shape, np.int64), np.zeros(len(draws_RT), np.int64)
    growing = np.arange(len(draws_RT))
    for position in range(limit):
        chosen = _choose(decoder.logits_RV, draws_RT[growing, position], temperature)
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
        _Decoder(model, [np.zeros(1, np.int64)])
    completions = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    return [completions[start : start + size] for start in range(0, size * len(prompts), size)]


def _choose(logits_RV: Tensor, draws_R: np.ndarray, temperature: float) -> np.ndarray:
    below_RV = (logits_RV.float() / temperature).softmax(1).cumsum_(1)
    points_R1 = torch.from_numpy(draws_R).to(below_RV)[:, None] * below_RV[:, -1:]
    chosen_R1 = torch.searchsorted(below_RV, points_R1).clamp_(max=below_RV.shape[1] - 1)
    return chosen_R1[:, 0].cpu().numpy()


class _Decoder:
    """Prompts, padded on the left, and the cache of all that has followed them."""

    logits_RV: Tensor
    _cache: Any

    def __init__(self, model: Any, prompts: list[np.ndarray]) -> None:
        self._model, self._cache = model, None
        self._accepted = inspect.signature(model.forward).parameters
        width = max(map(len, prompts))
        ids = np.stack([np.pad(prompt.astype(np.int64), (width - len(prompt), 0)) for prompt in prompts])
        mask = np.arange(width) >= width - np.array(list(map(len, prompts)))[:, None]
        self._mask_RT = torch.from_numpy(mask).long().to(model.device)
        self._run(ids)

    def keep(self, rows: np.ndarray) -> None:
        index = torch.from_numpy(rows).to(self._model.device)
        self._mask_RT, self.logits_RV = self._mask_RT[index], self.logits_RV[index]
        self._cache.reorder_cache(index)

    def advance(self, tokens_R: np.ndarray) -> None:
        self._mask_RT = torch.nn.functional.pad(self._mask_RT, (0, 1), value=1)
        self._run(tokens_R[:, None])

    def _run(self, ids: np.ndarray) -> None:
        positions = (self._mask_RT.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        output = self._model(
            input_ids=torch.from_numpy(ids).to(self._model.device),
            attention_mask=self._mask_RT,
            cache=self._cache,
            use_cache=True,
            **{key: value for key, value in optional.items() if key in self._accepted},
        )
        self._cache, self.logits_RV = output.get("cache"), output.logits[:, -1]
        if not hasattr(self._cache, "reorder_cache"):
            raise UserError(f"grpo samples with a KV cache, and {type(self._model).__name__} returns none.")
