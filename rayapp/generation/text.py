"""Continue texts, or reply to conversations, with the tokens that training would give them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rayapp.data.chat.turns import Conversation, RawText, read_turns, turn, with_calls_linked
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.errors import UserError
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models import build
from rayapp.models.config import context_length

Prompt = str | Sequence[Mapping[str, Any]]

# For a model without a limit of its own.
_MAX_CONTEXT = 1 << 22


class TextGenerator:
    def __init__(self, model: Any, encoder: ChatEncoder, system: str | None = None) -> None:
        self._model, self._encoder, self._generator = model, encoder, Generator(model)
        self._opening = [turn("system", system)] if system else []
        self._context = context_length(model.config)[1] or _MAX_CONTEXT
        self.stop_ids = build.stop_ids(model, encoder.tokenizer.stop_ids)

    def encode(self, prompt: Prompt, reply: str | None = None) -> TokenSequence:
        """A string goes through no template. A reply ends with a stop token, as in training."""
        try:
            side = RawText(prompt, reply) if isinstance(prompt, str) else self._dialogue(list(prompt), reply)
            sequence = TokenSequence.of(self._encoder.encode([self._encoder.mark(side)])[0])
        except Unreadable as error:
            raise UserError(f"Cannot reply to this prompt: {error}.") from None
        if len(sequence) + (reply is None) > self._context:
            what = "The prompt" if reply is None else "The prompt with its completion"
            raise UserError(
                f"{what} has {len(sequence):,} tokens, and the model's context is {self._context:,}."
            )
        build.require_embedded(self._model, int(sequence.ids.max()), self._encoder.reference.decode)
        return sequence

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        stop: Sequence[str] = (),
    ) -> list[str]:
        """Each prompt's new text, up to a stop token, a `stop` string, the limit or the context's end."""
        encoder = self._encoder
        requests = [
            Request(one.ids, min(max_new_tokens, self._context - len(one)), seed)
            for one, seed in zip(map(self.encode, prompts), seeds, strict=True)
        ]

        def has_stop(ids: list[int]) -> bool:
            text = encoder.decode_reply(ids, chat=bool(encoder.tokenizer.chat))
            return any(one in text for one in stop)

        def text_of(prompt: Prompt, request: Request, completion: np.ndarray) -> str:
            new = [token for token in completion.tolist() if token not in self.stop_ids]
            if isinstance(prompt, str):
                text = encoder.decode_continuation(request.prompt.tolist(), new)
            else:
                text = encoder.decode_reply(new, chat=True)
            return min((text.partition(one)[0] for one in stop), key=len, default=text)

        sampling = Sampling(self.stop_ids, encoder.tokenizer.vocab_size, float(temperature), top_p=top_p)
        completions = self._generator.generate(requests, sampling, is_done=has_stop if stop else None)
        return list(map(text_of, prompts, requests, completions))

    def _dialogue(self, messages: list[Any], reply: str | None) -> Conversation:
        if not messages:
            raise Unreadable("it has no message")
        turns = with_calls_linked(self._opening + read_turns(messages, "prompt"))
        return Conversation(turns + ([] if reply is None else [turn("assistant", reply)]), len(turns), None)
