"""The logits of the next token, for rows that grow. R: rows, T: positions, V: vocabulary."""

import functools
import inspect
import itertools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from rayapp.errors import UserError
from rayapp.models.experts import without_own_balancing

_HINTS = ("position_ids", "logits_to_keep")


def forward(model: Any, ids_RT: np.ndarray, **options: Any) -> Any:
    """Hints are left out for a model that does not take them."""
    accepted = _parameters(type(model).forward)
    given = {key: value for key, value in options.items() if key in accepted or key not in _HINTS}
    given |= without_own_balancing(model.config)  # It cannot take a mask that is longer than the input.
    return model(input_ids=torch.tensor(ids_RT, dtype=torch.long, device=model.device), **given)


@functools.cache
def _parameters(function: Any) -> Container[str]:
    return inspect.signature(function).parameters


def padded_right(rows: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])


class Decoder:
    """Prompts, padded on the left, and the cache of all that has followed them."""

    logits_RV: Tensor

    def __init__(self, model: Any, prompts: Sequence[np.ndarray], cache: Any = None) -> None:
        """A `cache` holds the first columns of the padded prompts already."""
        self._model, self._cache = model, cache
        width = max(map(len, prompts))
        ids = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
        mask = np.arange(width) >= width - np.array(list(map(len, prompts)))[:, None]
        self._mask_RT = torch.from_numpy(mask).long().to(model.device)
        self._run(ids if cache is None else ids[:, cache.get_seq_length() :])

    def keep(self, rows: np.ndarray) -> None:
        index = torch.from_numpy(rows).to(self._model.device)
        self._mask_RT, self.logits_RV = self._mask_RT[index], self.logits_RV[index]
        self._cache.reorder_cache(index)

    def advance(self, tokens_R: np.ndarray) -> None:
        self._mask_RT = torch.nn.functional.pad(self._mask_RT, (0, 1), value=1)
        self._run(tokens_R[:, None])

    def _run(self, ids: np.ndarray) -> None:
        output = forward(
            self._model,
            ids,
            attention_mask=self._mask_RT,
            cache=self._cache,
            use_cache=True,
            position_ids=(self._mask_RT.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            logits_to_keep=1,
        )
        self._cache, self.logits_RV = output.get("cache"), output.logits[:, -1]
        if not hasattr(self._cache, "reorder_cache"):
            raise UserError(f"Sampling takes a KV cache, and {type(self._model).__name__} returns none.")


class Rereader:
    """One row, run whole for every token. Any causal model can."""

    def __init__(self, model: Any, prompt: np.ndarray) -> None:
        self._model, self._ids = model, prompt[:0]
        self.advance(prompt)

    def keep(self, rows: np.ndarray) -> None:
        """Its only row goes on."""

    def advance(self, tokens: np.ndarray) -> None:
        self._ids = np.concatenate([self._ids, tokens])
        output = forward(self._model, self._ids[None], use_cache=False, logits_to_keep=1)
        self.logits_RV: Tensor = output.logits[:, -1]


class Prefixes:
    """Groups of prompts, with what those of a group begin with computed once."""

    def __init__(self, model: Any, groups: Sequence[Sequence[np.ndarray]]) -> None:
        self._model, self._prompts = model, list(itertools.chain.from_iterable(groups))
        self._group_R = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        prefixes = list(map(_shared_start, groups))
        self._shared_R = np.array(list(map(len, prefixes)))[self._group_R]
        self._cache = DynamicCache()  # Without a config, no layer forgets what has left its window.
        if self._shared_R.any():
            forward(model, padded_right(prefixes), cache=self._cache, use_cache=True, logits_to_keep=1)

    def decoder(self, rows: slice) -> Decoder:
        """Every row runs as many last tokens. So no padding lies between its tokens, where it would count
        towards a sliding window or a distance."""
        prompts = self._prompts[rows]
        lengths_R = np.array(list(map(len, prompts)))
        width = lengths_R.max() - (lengths_R - self._shared_R[rows]).max()
        if not width:
            return Decoder(self._model, prompts)
        columns_RT = np.maximum(0, np.arange(width) - (lengths_R.max() - lengths_R)[:, None])
        index = torch.from_numpy(self._group_R[rows, None]), slice(None), torch.from_numpy(columns_RT)
        cache = DynamicCache()
        for number, layer in enumerate(self._cache.layers):
            cache.update(layer.keys[index].transpose(1, 2), layer.values[index].transpose(1, 2), number)
        return Decoder(self._model, prompts, cache)


def _shared_start(prompts: Sequence[np.ndarray]) -> np.ndarray:
    """Short of any prompt's last token, whose logits are needed."""
    most = min(map(len, prompts)) - 1
    same = np.all([prompt[:most] == prompts[0][:most] for prompt in prompts], axis=0)
    return prompts[0][: np.append(same, False).argmin()]


@torch.inference_mode()
def shares_prefixes(model: Any) -> bool:
    """Whether `Prefixes` gives this model's own logits. A recurrent state, for one, cannot be cut and shifted."""
    groups = [[np.arange(1, 10), np.array([1, 2, 3, 4, 5, 6, 11])], [np.arange(12, 17)]]
    try:
        decoder = Prefixes(model, groups).decoder(slice(None))
        decoder.advance(np.array([7, 7, 7]))
    except Exception:  # Each such model fails in its own way.
        return False
    alone = torch.cat([Rereader(model, np.append(one, 7)).logits_RV for group in groups for one in group])
    rounding = 1e-4 if model.dtype == torch.float32 else 5e-2
    return bool((decoder.logits_RV - alone).abs().max() <= rounding * alone.abs().max())
