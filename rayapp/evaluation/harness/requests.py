"""A task's requests as tokens, in batches for the workers. They are tokenized as lm-eval's `hf` model does it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rayapp.errors import UserError, brief
from rayapp.generation.prefix_tree import shared_lengths

_NEW_TOKENS_IN_A_BATCH = 16_384
_PROMPTS_IN_A_BATCH = 32
SAMPLING_OPTIONS = ("top_k", "top_p", "repetition_penalty", "num_beams")
GENERATION_OPTIONS = ("until", "max_gen_toks", "do_sample", "temperature", *SAMPLING_OPTIONS)


class Likelihood(NamedTuple):
    number: int
    ids: np.ndarray
    scored: int
    """How many of the last tokens are scored."""
    rolling: bool = False
    """Whether a text that is too long is scored in several windows, and not cut."""


class Continuation(NamedTuple):
    number: int
    ids: np.ndarray
    options: dict[str, Any]
    """lm-eval's `generation_kwargs`."""


class Answer(NamedTuple):
    number: int
    value: Any
    """What lm-eval expects for the request."""
    truncated: bool


class RequestEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._first_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._first_text = None if self._first_id is None else tokenizer.decode(self._first_id)
        self._context = functools.lru_cache(maxsize=16)(self._encode)

    def chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        import jinja2

        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        for turns in chat_history, [one for one in chat_history if one["role"] != "system"]:
            try:
                return self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
            except jinja2.TemplateError as error:  # Some refuse a system message.
                cause = brief(error)
        raise UserError(f"The chat template refuses a task's prompt: {cause}")

    def likelihood(self, number: int, context: str, continuation: str) -> Likelihood:
        # Spaces at the end of a context are a part of the next token.
        whole, context = context + continuation, context.rstrip()
        before = self._context(context) if context else []
        if before:
            after = self._encode(whole)[len(before) :] or self._bare(whole[len(context) :])
        else:
            after = self._bare(whole)
            before, after = (
                (after[:1], after[1:]) if after[:1] == [self._first_id] else ([self._first()], after)
            )
        return Likelihood(number, np.array(before + after, np.int32), len(after))

    def rolling(self, number: int, text: str) -> Likelihood:
        ids = self._encode(text)
        return Likelihood(number, np.array([self._first(), *ids], np.int32), len(ids), rolling=True)

    def continuation(self, number: int, context: str, options: dict[str, Any]) -> Continuation:
        return Continuation(number, np.array(self._context(context) or [self._first()], np.int32), options)

    def _first(self) -> int:
        if self._first_id is None:
            raise UserError(
                "This task needs a token to begin a text with, and the tokenizer has no BOS or EOS."
            )
        return self._first_id

    def _encode(self, text: str) -> list[int]:
        if self._first_text and text.startswith(self._first_text):  # A chat template has written it.
            return self._bare(text)
        return self._tokenizer.encode(text, split_special_tokens=False, verbose=False)

    def _bare(self, text: str) -> list[int]:
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False
        )


def likelihood_batches(requests: Sequence[Likelihood]) -> Iterator[list[Likelihood]]:
    """Requests with a common beginning stay together. A batch ends where its neighbours share least."""
    ordered = sorted(requests, key=lambda one: one.ids.astype(">u4").tobytes())
    shared = shared_lengths([one.ids for one in ordered])
    totals, start = np.cumsum([len(one.ids) for one in ordered] - shared), 0
    while start < len(ordered):
        low, end = np.searchsorted(
            totals, totals[start] + np.array([0.5, 1]) * _NEW_TOKENS_IN_A_BATCH, "right"
        ).tolist()
        end = end if end == len(ordered) else low + int(shared[low : end + 1].argmin())
        yield ordered[start:end]
        start = end


def continuation_batches(requests: Sequence[Continuation]) -> Iterator[list[Continuation]]:
    alike: dict[str, list[Continuation]] = {}
    for one in sorted(requests, key=lambda one: -len(one.ids)):
        alike.setdefault(repr(one.options), []).append(one)
    for own in alike.values():
        yield from (
            own[start : start + _PROMPTS_IN_A_BATCH] for start in range(0, len(own), _PROMPTS_IN_A_BATCH)
        )
