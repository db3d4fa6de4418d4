"""The entry point for generation: prompts' token ids in, completions' token ids out. R: rows, V: vocabulary."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rayapp.generation.decoding import ContinuousDecoder, Decoder, PrefixCache, forward
from rayapp.generation.request import Request, Sampling
from rayapp.generation.sampling import decode
from rayapp.generation.scheduling import ContinuousBatches, Scheduler, StaticBatches
from rayapp.models.positions import ScaledRotary, max_shared_row_length

_PROBES = [np.arange(1, 10), np.array([1, 2, 3, 4, 5, 6, 11]), np.arange(12, 17)]
_PROBES_SHARE, _PROBE_TOKEN = 6, 7
_FLOAT32_ROUNDING, _BFLOAT16_ROUNDING = 1e-4, 5e-2


class Generator:
    """Prompts are batched only where that gives each the logits that it has alone, which is probed once."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def padded_columns(self) -> int:
        """The greatest width at which each row of a left-padded batch has the logits that it has alone."""
        return self._widths[0]

    @property
    def continuous_columns(self) -> int:
        """The same for a batch that rows join and leave. A recurrent state cannot be cut and shifted."""
        return self._widths[1]

    @functools.cached_property
    @torch.no_grad()
    def _widths(self) -> tuple[int, int]:
        model = self._model
        try:
            padded, repadded = (Decoder(model, _PROBES, pad_id=pad_id) for pad_id in (0, 20))
            logits_RV, repadded_RV = _one_step(padded), _one_step(repadded)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return 0, 0
        alone_RV, widest = _unbatched(model), max_shared_row_length(model.config)
        # Batches of one shape are rounded alike, so this finds a leak that bfloat16's tolerance would hide.
        no_leak = (logits_RV - repadded_RV).abs().max() <= _FLOAT32_ROUNDING * logits_RV.abs().max()
        if not (no_leak and _matches(model, logits_RV, alone_RV)):
            return 0, 0
        joins = padded.caches_only_keys_and_values and _rows_can_join(model, alone_RV)
        return widest, min(widest, ScaledRotary(model).short_length) if joins else 0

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

        At most the rows of `batch_size` requests run at once, and those that end make room for waiting ones.
        Workers that shard the model must run each forward pass together. They give `any_worker`, a logical or
        over all of them, and read `padded_columns` together beforehand.
        """
        if sampling.num_beams > 1:
            return [self._beam_search(request, sampling) for request in requests]
        completions, before_forward = [], functools.partial(any_worker, True)
        if requests:
            scheduler = self._scheduler(requests, batch_size or len(requests), before_forward)
            completions = decode(scheduler, sampling, is_done, before_forward)
        while any_worker(False):  # The others still need this worker's shard of the weights.
            Decoder(self._model, [np.zeros(1, np.int64)])
        return completions

    def _scheduler(
        self, requests: Sequence[Request], batch_size: int, before_forward: Callable[[], object]
    ) -> Scheduler:
        if len(requests) == 1 and requests[0].num_completions == 1:  # It needs no probe.
            return StaticBatches(self._model, requests, 1, before_forward)
        if max(len(one.prompt) + one.max_new_tokens for one in requests) <= self.continuous_columns:
            return ContinuousBatches(self._model, requests, batch_size, before_forward)
        width = max(len(one.prompt) for one in requests) + max(one.max_new_tokens for one in requests)
        size = batch_size if width <= self.padded_columns else 1
        return StaticBatches(self._model, requests, size, before_forward)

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


def _rows_can_join(model: Any, alone_RV: Tensor) -> bool:
    try:
        prefixes = PrefixCache(model, [(_PROBES_SHARE, _PROBES[:2]), (0, _PROBES[2:])])
        decoder = ContinuousDecoder(model, len(_PROBES))
        decoder.join(prefixes.decoder(slice(2)), np.arange(2))
        decoder.join(prefixes.decoder(slice(2, 3)), np.arange(1))
        return _matches(model, _one_step(decoder), alone_RV)
    except Exception:  # Each such model fails in its own way.
        return False


def _unbatched(model: Any) -> Tensor:
    rows = (np.append(prompt, _PROBE_TOKEN)[None] for prompt in _PROBES)
    return torch.cat([forward(model, row, use_cache=False, logits_to_keep=1).logits[:, -1] for row in rows])


def _matches(model: Any, logits_RV: Tensor, alone_RV: Tensor) -> bool:
    in_16_bits = model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
    rounding = _BFLOAT16_ROUNDING if in_16_bits else _FLOAT32_ROUNDING
    return bool((logits_RV - alone_RV).abs().max() <= rounding * alone_RV.abs().max())
