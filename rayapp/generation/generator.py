"""The entry point for generation: prompts' token ids in, completions' token ids out. R: rows, V: vocabulary."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rayapp.generation.decoding import Decoder, PrefixCache, forward
from rayapp.generation.request import Request, Sampling
from rayapp.generation.sampling import decode
from rayapp.models.positions import ScaledRotary, max_shared_row_length

_PROBES = [np.arange(1, 10), np.array([1, 2, 3, 4, 5, 6, 11]), np.arange(12, 17)]
_PROBE_TOKEN = 7
_FLOAT32_ROUNDING, _BFLOAT16_ROUNDING = 1e-4, 5e-2


class Generator:
    """Prompts are batched only where that gives each the logits that it has alone, which is probed once."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    @torch.no_grad()
    def padded_columns(self) -> int:
        """The greatest width at which each row of a left-padded batch has the logits that it has alone."""
        model = self._model
        try:
            logits_RV, repadded_RV = (_one_step(Decoder(model, _PROBES, pad_id=pad_id)) for pad_id in (0, 20))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return 0
        # Batches of one shape are rounded alike, so this finds a leak that bfloat16's tolerance would hide.
        no_leak = (logits_RV - repadded_RV).abs().max() <= _FLOAT32_ROUNDING * logits_RV.abs().max()
        return max_shared_row_length(model.config) if no_leak and _matches_unbatched(model, logits_RV) else 0

    @functools.cached_property
    @torch.inference_mode()
    def shares_prefixes(self) -> bool:
        """Whether `PrefixCache` gives the model's own logits. A recurrent state cannot be cut and shifted."""
        try:
            logits_RV = _one_step(PrefixCache(self._model, [_PROBES[:2], _PROBES[2:]]).decoder(slice(None)))
        except Exception:  # Each such model fails in its own way.
            return False
        return _matches_unbatched(self._model, logits_RV)

    @torch.no_grad()
    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        batch_size: int | None = None,
        is_done: Callable[[list[int]], bool] | None = None,
        any_worker: Callable[[bool], bool] = bool,
    ) -> list[np.ndarray]:
        """All the completions in order, each with its stop token. `is_done` may end one earlier.

        Workers that shard the model must run each forward pass together. They give `any_worker`, a logical or
        over all of them, and read `padded_columns` together beforehand.
        """
        if sampling.num_beams > 1:
            return [self._beam_search(request, sampling) for request in requests]
        completions, before_forward = [], functools.partial(any_worker, True)
        batched, cache = self._prepare_batching(requests) if requests else (False, None)
        size = (batch_size or len(requests)) if batched else 1
        for start in range(0, len(requests), size):
            batch = requests[rows := slice(start, start + size)]
            before_forward()
            decoder = cache.decoder(rows) if cache else Decoder(self._model, [one.prompt for one in batch])
            decoder.keep(np.arange(len(batch)).repeat([one.num_completions for one in batch]))
            draws = [row for one in batch for row in one.draws()]
            completions += decode(decoder, draws, sampling, is_done, before_forward)
        while any_worker(False):  # The others still need this worker's shard of the weights.
            Decoder(self._model, [np.zeros(1, np.int64)])
        return completions

    def _prepare_batching(self, requests: Sequence[Request]) -> tuple[bool, PrefixCache | None]:
        """Whether the requests may be batched, and the cache of their prefixes if they have groups."""
        model, longest = self._model, max(len(one.prompt) for one in requests)
        width = longest + max(one.max_new_tokens for one in requests)
        if requests[0].prefix_group is None:
            return len(requests) == 1 or width <= self.padded_columns, None
        fits = longest <= ScaledRotary(model).short_length and width <= max_shared_row_length(model.config)
        if not (fits and self.shares_prefixes):
            return False, None
        groups = itertools.groupby(requests, lambda one: one.prefix_group)
        return True, PrefixCache(model, [[one.prompt for one in group] for _, group in groups])

    def _beam_search(self, request: Request, sampling: Sampling) -> np.ndarray:
        """Beam search is left to transformers."""
        model, stops = self._model, list(sampling.stop_ids)
        model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
        ids = torch.from_numpy(request.prompt.astype(np.int64))[None].to(model.device)
        rows = model.config.get_text_config().vocab_size
        filters = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        torch.manual_seed(request.seed)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            num_beams=sampling.num_beams,
            repetition_penalty=sampling.repetition_penalty,
            suppress_tokens=list(range(sampling.vocab_size or rows, rows)) or None,
            do_sample=bool(sampling.temperature),
            **(filters if sampling.temperature else {}),
        )
        return output[0, len(request.prompt) :].cpu().numpy()


def _one_step(decoder: Decoder) -> Tensor:
    decoder.advance(np.full(len(decoder.ids_RT), _PROBE_TOKEN))
    return decoder.logits_RV


def _matches_unbatched(model: Any, logits_RV: Tensor) -> bool:
    rows = (np.append(prompt, _PROBE_TOKEN)[None] for prompt in _PROBES)
    outputs = (forward(model, row, use_cache=False, logits_to_keep=1) for row in rows)
    alone_RV = torch.cat([output.logits[:, -1] for output in outputs])
    in_16_bits = model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
    rounding = _BFLOAT16_ROUNDING if in_16_bits else _FLOAT32_ROUNDING
    return bool((logits_RV - alone_RV).abs().max() <= rounding * alone_RV.abs().max())
