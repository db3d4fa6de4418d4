"""Next-token logits with a KV cache. R: rows, T: positions, V: vocabulary."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from rayapp.generation.kv_cache import SlotLayer
from rayapp.generation.unpadding import skipping_padding
from rayapp.models.experts import without_own_balancing
from rayapp.models.positions import ScaledRotary

_OPTIONAL = ("position_ids", "logits_to_keep")
_signature = functools.cache(inspect.signature)


def forward(model: Any, ids_RT: np.ndarray, **options: Any) -> Any:
    """Call the model, leaving out the optional arguments that it does not take."""
    accepted = _signature(type(model).forward).parameters
    given = {key: value for key, value in options.items() if key in accepted or key not in _OPTIONAL}
    given |= without_own_balancing(model.config)  # It cannot take a mask that is longer than the input.
    return model(input_ids=torch.tensor(ids_RT, dtype=torch.long, device=model.device), **given)


def padded_right(rows: Sequence[np.ndarray]) -> np.ndarray:
    padded_RT = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for number, row in enumerate(rows):
        padded_RT[number, : len(row)] = row
    return padded_RT


class Decoder:
    """A batch of left-padded prompts, the tokens generated so far, and the logits of the next.

    Without a cache, as when the model returns none, each forward pass reads the whole rows.
    """

    logits_RV: Tensor

    def __init__(self, model: Any, prompts: Sequence[np.ndarray], cache: Any = None, pad_id: int = 0) -> None:
        """A `cache` holds the first columns of the padded prompts already."""
        self._model, self._cache, self._rotary = model, cache, ScaledRotary(model)
        width = max(map(len, prompts))
        self.mask_RT = np.arange(width) >= width - np.array(list(map(len, prompts)))[:, None]
        self.ids_RT = np.full(self.mask_RT.shape, pad_id, np.int64)
        self.ids_RT[self.mask_RT] = np.concatenate(prompts)
        self._run(0 if cache is None else cache.get_seq_length())

    @property
    def caches_only_keys_and_values(self) -> bool:
        plain = DynamicLayer, DynamicSlidingWindowLayer, DummyLayer  # The last reads an earlier layer's.
        return type(self._cache) is DynamicCache and all(type(one) in plain for one in self._cache.layers)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows only. One may be listed several times."""
        if np.array_equal(rows, np.arange(len(self.ids_RT))):
            return
        index = torch.from_numpy(rows).to(self._model.device)
        self.ids_RT, self.mask_RT = self.ids_RT[rows], self.mask_RT[rows]
        self.logits_RV = self.logits_RV[index]
        # A family's own cache may inherit the method, and hold a state that it does not reorder.
        if len(rows) and type(self._cache) is DynamicCache:
            self._cache.reorder_cache(index)
        else:
            self._cache = None

    def advance(self, tokens_R: np.ndarray) -> None:
        self.ids_RT = np.column_stack([self.ids_RT, tokens_R])
        self.mask_RT = np.column_stack([self.mask_RT, np.ones(len(tokens_R), bool)])
        if self._rotary.switches_at(self.mask_RT.sum(1)):  # The cached keys have the short factors.
            self._cache = None
        is_padded = self._model.device.type == "cpu" and not self.mask_RT.all()
        with skipping_padding() if is_padded else nullcontext():
            self._run(0 if self._cache is None else self.ids_RT.shape[1] - 1)

    def _run(self, cached: int) -> None:
        mask_RT, ids = torch.from_numpy(self.mask_RT).to(self._model.device).long(), self.ids_RT[:, cached:]
        key = "state" if self._model.config.model_type == "rwkv" else "cache"
        with self._rotary.of(np.broadcast_to(self.mask_RT.sum(1, keepdims=True), ids.shape)):
            output = forward(
                self._model,
                ids,
                attention_mask=None if self.mask_RT.all() else mask_RT,  # Mamba takes none beside a cache.
                **{key: self._cache},
                use_cache=True,
                position_ids=(mask_RT.cumsum(1) - 1).clamp(min=0)[:, cached:],
                logits_to_keep=1,
            )
        self._cache, self.logits_RV = output.get(key), output.logits[:, -1]
        if key == "state" and len(ids) > 1:  # A step from RWKV's state mixes the rows.
            self._cache = None


class ContinuousDecoder(Decoder):
    """A decoder that begins empty, and that rows join while others are under way."""

    def __init__(self, model: Any, slots: int) -> None:
        """`slots` is the most rows that it will hold."""
        self._model, self._cache, self._rotary = model, DynamicCache(), ScaledRotary(model)
        self._slots = slots
        self.ids_RT, self.mask_RT = np.zeros((0, 0), np.int64), np.zeros((0, 0), bool)

    def join(self, other: Decoder, rows: np.ndarray) -> None:
        """Append these rows of a decoder from `PrefixCache`. One may be listed several times."""
        index, layers = torch.from_numpy(rows).to(self._model.device), other._cache.layers
        self._cache.layers = self._cache.layers or [SlotLayer(layer, self._slots) for layer in layers]
        for own, layer in zip(self._cache.layers, layers, strict=True):
            own.join(layer, index)
        logits_RV = other.logits_RV[index]
        self.logits_RV = torch.cat([self.logits_RV, logits_RV]) if len(self.ids_RT) else logits_RV
        self.ids_RT = _stacked(self.ids_RT, other.ids_RT[rows])
        self.mask_RT = _stacked(self.mask_RT, other.mask_RT[rows])

    def keep(self, rows: np.ndarray) -> None:
        """A row either stays in its place or takes that of one that leaves. `advance` must come next."""
        if len(rows) == len(self.ids_RT):
            return
        moves = [(source, target) for target, source in enumerate(rows.tolist()) if source != target]
        width = int(self.mask_RT[rows].sum(1).max(initial=0))
        first = self.ids_RT.shape[1] - width
        self.ids_RT, self.mask_RT = self.ids_RT[rows, first:], self.mask_RT[rows, first:]
        for layer in self._cache.layers:
            layer.shrink(moves, len(rows), width)


def _stacked(*blocks_RT: np.ndarray) -> np.ndarray:
    width = max(one.shape[1] for one in blocks_RT)
    return np.concatenate([np.pad(one, ((0, 0), (width - one.shape[1], 0))) for one in blocks_RT])


class PrefixCache:
    """The KV cache of each group of prompts' common prefix."""

    def __init__(self, model: Any, groups: Sequence[tuple[int, Sequence[np.ndarray]]]) -> None:
        """Each group has its prefix's length, and its prompts."""
        self._model, self._prompts = model, [prompt for _, prompts in groups for prompt in prompts]
        sizes, shared = [len(prompts) for _, prompts in groups], np.array([length for length, _ in groups])
        self._shared_R = shared.repeat(sizes)
        self._group_R = (np.cumsum(shared > 0) - 1).repeat(sizes)  # One without a prefix copies only padding.
        self._cache = DynamicCache()  # Without a config, no layer forgets what has left its window.
        if prefixes := [prompts[0][:length] for length, prompts in groups if length]:
            forward(model, padded_right(prefixes), cache=self._cache, use_cache=True, logits_to_keep=1)

    def decoder(self, rows: slice) -> Decoder:
        """Every row runs the same number of final tokens, so no padding lies between a row's tokens, where it
        would count towards a sliding window or a distance."""
        prompts = self._prompts[rows]
        lengths_R = np.array(list(map(len, prompts)))
        width = lengths_R.max() - (lengths_R - self._shared_R[rows]).max()
        if not width:
            return Decoder(self._model, prompts, DynamicCache())
        columns_RT = np.maximum(0, np.arange(width) - (lengths_R.max() - lengths_R)[:, None])
        index = torch.from_numpy(self._group_R[rows, None]), slice(None), torch.from_numpy(columns_RT)
        cache = DynamicCache()
        for number, layer in enumerate(self._cache.layers):
            cache.update(layer.keys[index].transpose(1, 2), layer.values[index].transpose(1, 2), number)
        return Decoder(self._model, prompts, cache)
