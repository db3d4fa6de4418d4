"""One completion of each of a batch of prompts, by the `generation` section of a declarative config."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from rayapp.generation.decoding import padded_columns
from rayapp.generation.sampling import Filters, sample_groups
from rayapp.tabular.config.schema import Generation


class Completer:
    def __init__(self, model: Any, known: int, stop_ids: tuple[int, ...]) -> None:
        self._model, self._known, self._stop_ids = model, known, stop_ids
        self._columns = padded_columns(model)
        model.generation_config = GenerationConfig(eos_token_id=list(stop_ids), pad_token_id=stop_ids[0])

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[np.ndarray], settings: Generation, most_new: int, seeds: Sequence[int]
    ) -> list[np.ndarray]:
        """Each with its stop token. It depends on its own prompt and seed alone."""
        temperature = settings.temperature if settings.do_sample else 0
        if settings.num_beams > 1:
            pairs = zip(prompts, seeds, strict=True)
            return [self._best_beam(prompt, settings, temperature, most_new, seed) for prompt, seed in pairs]
        filters = Filters(self._known, settings.top_k, settings.top_p, settings.repetition_penalty)
        draws = [np.random.default_rng(seed).random((1, most_new)) for seed in seeds]
        size = len(prompts) if max(map(len, prompts)) + most_new <= self._columns else 1
        return [
            completion
            for some in (slice(start, start + size) for start in range(0, len(prompts), size))
            for (completion,) in sample_groups(
                self._model, prompts[some], draws[some], self._stop_ids, temperature, filters=filters
            )
        ]

    def _best_beam(
        self, prompt: np.ndarray, settings: Generation, temperature: float, most_new: int, seed: int
    ) -> np.ndarray:
        ids = torch.from_numpy(prompt.astype(np.int64))[None].to(self._model.device)
        rows = self._model.config.get_text_config().vocab_size
        torch.manual_seed(seed)
        written = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most_new,
            num_beams=settings.num_beams,
            repetition_penalty=settings.repetition_penalty,
            suppress_tokens=list(range(self._known, rows)) or None,
            do_sample=bool(temperature),
            **(settings.model_dump(include={"temperature", "top_k", "top_p"}) if temperature else {}),
        )
        return written[0, len(prompt) :].cpu().numpy()
