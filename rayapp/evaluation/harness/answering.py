"""Answer a batch of a task's requests, on a worker."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rayapp.data.permutation import key_of
from rayapp.errors import UserError
from rayapp.evaluation.harness.requests import SAMPLING_OPTIONS, Answer, Continuation, Likelihood
from rayapp.evaluation.likelihoods import Likelihoods, Scored
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models.build import require_embedded, stop_ids


class Answering:
    def __init__(
        self, model: Any, tokenizer: Any, length: int, turn_ends: Callable[[], Sequence[int]]
    ) -> None:
        """`length` is the most tokens that the model is given at once. `turn_ends` finds the tokens that end a reply."""
        self._model, self._tokenizer, self._length = model, tokenizer, length
        self._turn_ends = functools.cache(turn_ends)
        self._likelihoods, self._generator = Likelihoods(model), Generator(model)

    def __call__(self, batch: list[Any]) -> list[Answer]:
        require_embedded(self._model, max(int(one.ids.max()) for one in batch), self._tokenizer.decode)
        return self._continue(batch) if isinstance(batch[0], Continuation) else self._score(batch)

    def _score(self, batch: list[Likelihood]) -> list[Answer]:
        windows = [list(self._windows(one)) for one in batch]
        results = iter(self._likelihoods([window for own in windows for window in own]))
        answers = []
        for one, own in zip(batch, windows, strict=True):
            found = [next(results) for _ in own]
            value = sum(log_prob for log_prob, _ in found) if one.rolling else found[0]
            answers.append(Answer(one.number, value, not one.rolling and len(one.ids) > self._length + 1))
        return answers

    def _windows(self, request: Likelihood) -> Iterator[Scored]:
        ids, length = request.ids, self._length
        if request.rolling:  # Each window scores the tokens that the one before did not reach.
            for done in range(len(ids) - request.scored, len(ids), length):
                end = min(len(ids), done + length)
                yield Scored(ids[max(0, end - length - 1) : end], end - done)
        elif request.scored > length:
            raise UserError(
                f"A task's answer has {request.scored:,} tokens, and the model's context is {length:,}."
            )
        else:
            yield Scored(ids[-length - 1 :], request.scored)

    def _continue(self, batch: list[Continuation]) -> list[Answer]:
        options, tokenizer = batch[0].options, self._tokenizer
        if (room := self._length - (new_tokens := options["max_gen_toks"])) < 1:
            raise UserError(
                f"A task generates {new_tokens:,} tokens, and the model's context is {self._length:,}."
            )
        until = list(filter(None, options["until"]))
        sampling = Sampling(
            stop_ids(self._model, [tokenizer.eos_token_id, *self._turn_ends()]),
            max(tokenizer.get_vocab().values()) + 1,
            float(options.get("temperature", 1)) if options["do_sample"] else 0.0,
            **{key: options[key] for key in SAMPLING_OPTIONS if options.get(key)},
        )

        def text_of(ids: list[int]) -> str:
            text = tokenizer.decode(ids, skip_special_tokens=True)
            for stop in until:
                text = text.partition(stop)[0]
            return text

        def is_done(ids: list[int]) -> bool:
            # Each token has a byte or more, so a stop string that has just ended lies within so many.
            text = tokenizer.decode(ids[-2 - max((len(one.encode()) for one in until), default=0) :])
            return any(one in text for one in until)

        requests = [Request(one.ids[-room:], new_tokens, key_of("task", one.number)) for one in batch]
        completions = self._generator.generate(requests, sampling, is_done=is_done)
        return [
            Answer(one.number, text_of(ids.tolist()), len(one.ids) > room)
            for one, ids in zip(batch, completions, strict=True)
        ]
