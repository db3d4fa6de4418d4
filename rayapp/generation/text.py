"""Continue texts, or reply to conversations, with the tokens that training would give them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.errors import UserError
from rayapp.generation.generator import Generator
from rayapp.generation.prompts import Prompt, encode_prompt
from rayapp.generation.request import Request, Sampling
from rayapp.generation.stop_strings import StopStrings
from rayapp.models import build
from rayapp.models.config import context_length

# For a model without a limit of its own.
MAX_CONTEXT = 1 << 22


class TextGenerator:
    def __init__(
        self, model: Any, encoder: ChatEncoder, system: str | None = None, in_training: bool = False
    ) -> None:
        """A model `in_training` must not be left with tensors of inference mode, such as FSDP's gathered weights."""
        self._in_training = in_training
        self._model, self._encoder, self._system = model, encoder, system
        self.generator = Generator(model)
        self._context = context_length(model.config)[1] or MAX_CONTEXT
        self.stop_ids = build.stop_ids(model, encoder.tokenizer.stop_ids)

    def encode(self, prompt: Prompt, reply: str | None = None) -> TokenSequence:
        """Refuses what the model cannot read."""
        try:
            sequence = encode_prompt(self._encoder, prompt, reply, self._system)
        except Unreadable as error:
            raise UserError(f"Cannot reply to this prompt: {error}.") from None
        if len(sequence) + (reply is None) > self._context:
            what = "The prompt" if reply is None else "The prompt with its completion"
            raise UserError(
                f"{what} has {len(sequence):,} tokens, and the model's context is {self._context:,}."
            )
        build.require_embedded(self._model, int(sequence.ids.max()), self._encoder.reference.decode)
        return sequence

    def generate(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        stop: Sequence[str] = (),
        batch_size: int | None = None,
        any_worker: Callable[[bool], bool] = bool,
    ) -> list[str]:
        """Each prompt's new text, up to a stop token, a `stop` string, the limit or the context's end.

        The last two arguments are those of `Generator.generate`.
        """
        encoder = self._encoder
        requests = [
            Request(one.ids, min(max_new_tokens, self._context - len(one)), seed)
            for one, seed in zip(map(self.encode, prompts), seeds, strict=True)
        ]

        strings = StopStrings(
            stop, functools.partial(encoder.decode_reply, chat=bool(encoder.tokenizer.chat))
        )

        def text_of(prompt: Prompt, request: Request, completion: np.ndarray) -> str:
            new = [token for token in completion.tolist() if token not in self.stop_ids]
            if isinstance(prompt, str):
                text = encoder.decode_continuation(request.prompt.tolist(), new)
            else:
                text = encoder.decode_reply(new, chat=True)
            return strings.cut(text)

        sampling = Sampling(
            self.stop_ids,
            encoder.tokenizer.vocab_size,
            float(temperature),
            top_p=top_p,
            refuse_nan=not self._in_training,
        )
        with torch.inference_mode(not self._in_training):
            completions = self.generator.generate(requests, sampling, batch_size, strings.reached, any_worker)
        return list(map(text_of, prompts, requests, completions))
