"""The model as a user's evaluator gets it."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayapp.data.permutation import key_of
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError
from rayapp.evaluation.losses import window_losses
from rayapp.evaluation.task import ModelInfo, Window
from rayapp.generation.request import require_valid_options
from rayapp.generation.text import Prompt, TextGenerator


class LanguageModel:
    """A prompt is a string, which goes through no template, or a list of chat messages.

    `model` and `tokenizer` are transformers' own objects.
    """

    def __init__(self, model: Any, tokenizer: Any, info: ModelInfo, batch_size: int) -> None:
        self.model, self.tokenizer, self._batch_size = model, tokenizer, batch_size
        self._generator = functools.cache(
            lambda chat: TextGenerator(model, load_encoder(info.tokenizer, info.trust_remote_code, chat))
        )

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] | None = (),
        seed: int = 0,
    ) -> list[str]:
        """The text that follows each prompt, up to the first `stop` string. A temperature of 0 is greedy."""
        require_valid_options(max_new_tokens, temperature, top_p)
        generator, seeds, repeats = self._generator_for(prompts), [], Counter[str]()
        for text in map(repr, prompts):  # A repeated prompt gets another sample.
            repeats[text] += 1
            seeds.append(key_of(seed, "evaluator", text, repeats[text]))
        stops = list(filter(None, [stop] if isinstance(stop, str) else stop or ()))
        return generator.generate(prompts, seeds, max_new_tokens, temperature, top_p, stops)

    def log_probs(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float]:
        """The summed log-probability of each completion after its prompt, without a closing stop token."""
        generator = self._generator_for(prompts)
        if isinstance(completions, str) or len(completions) != len(prompts):
            raise UserError("log_probs takes a list of prompts, and a list with one completion for each.")
        for odd in (one for one in completions if not isinstance(one, str)):
            raise UserError(f"log_probs takes each completion as a string, not {odd!r:.60}.")
        sequences = list(map(generator.encode, prompts, completions))
        windows = [Window(number, 0, one.ids, one.prompt_length) for number, one in enumerate(sequences)]
        windows.sort(key=lambda one: -len(one.ids))
        sums = [0.0] * len(windows)
        for number, _, losses in window_losses(self.model, self._batch_size, windows) if windows else ():
            has_stop = sequences[number].ids[-1] in generator.stop_ids
            sums[number] = -float(losses[: len(losses) - has_stop].sum(dtype=np.float64))
        return sums

    def _generator_for(self, prompts: Sequence[Prompt]) -> TextGenerator:
        if isinstance(prompts, str) or not all(isinstance(one, str | list | tuple) for one in prompts):
            raise UserError(
                f"Give a list of prompts, each a string or a list of messages, not {prompts!r:.60}."
            )
        return self._generator(not all(isinstance(one, str) for one in prompts))
