"""One completion of each of a batch of prompts, by the `generation` section of a declarative config."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling


class Completer:
    def __init__(self, model: Any, vocab_size: int, stop_ids: tuple[int, ...]) -> None:
        self._generator, self._vocab_size, self._stop_ids = Generator(model), vocab_size, stop_ids

    def __call__(
        self, prompts: Sequence[np.ndarray], settings: Any, max_new_tokens: int, seeds: Sequence[int]
    ) -> list[np.ndarray]:
        filters = settings.model_dump(include={"top_k", "top_p", "repetition_penalty", "num_beams"})
        temperature = settings.temperature if settings.do_sample else 0
        requests = [Request(ids, max_new_tokens, seed) for ids, seed in zip(prompts, seeds, strict=True)]
        sampling = Sampling(self._stop_ids, self._vocab_size, temperature, **filters)
        return self._generator.generate(requests, sampling)
