"""Complete a part of `generate`'s prompts on a worker: sample, call tools, score, and select."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.chat.generated import Candidate, output_record
from rayapp.data.chat.turns import turn
from rayapp.data.permutation import key_of
from rayapp.data.prepare.prompts import Part, Prompt
from rayapp.data.read.writing import as_json
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.errors import UserError
from rayapp.evaluation.task import ModelInfo
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.generation.stop_strings import StopStrings
from rayapp.generation.text import MAX_CONTEXT
from rayapp.models import build
from rayapp.objectives.reward_functions import Completion, Rewards
from rayapp.objectives.tool_calls import CallFormat
from rayapp.objectives.tool_turns import Episode, ToolRunner
from rayapp.recipe.generation import Generation


class Completed(NamedTuple):
    part: Part
    lines: bytes
    failures: list[str]
    """Why rewards were skipped."""


class Completer:
    def __init__(self, settings: Generation, info: ModelInfo, model: Any, encoder: ChatEncoder) -> None:
        self._settings, self._model, self._encoder = settings, model, encoder
        self._generator, self._context = Generator(model), info.context_length or MAX_CONTEXT
        stops = build.stop_ids(model, encoder.tokenizer.stop_ids)
        self._sampling = Sampling(
            stops, encoder.tokenizer.vocab_size, settings.temperature, top_p=settings.top_p, refuse_nan=True
        )
        self._decode = functools.partial(encoder.decode_reply, chat=bool(settings.chat))
        self._stop = StopStrings(settings.stop, self._decode)
        self._rewards = Rewards(settings.rewards, model.device, model.dtype, info.trust_remote_code)
        if settings.tools.functions:
            self._tools = ToolRunner(settings.tools, encoder, stops, settings.max_new_tokens)

    def __call__(self, parts: list[Part]) -> list[Completed]:
        return list(map(self._complete, parts))

    def _complete(self, part: Part) -> Completed:
        prompts, n = part.read(), self._settings.n
        episodes = self._sample(prompts, part.first)
        asked = [prompt for prompt in prompts for _ in range(n)]
        candidates = list(map(self._candidate, asked, episodes))
        scores = self._rewards.score(list(map(_for_rewards, asked, episodes, candidates)))
        scored = [
            one._replace(reward=None if math.isnan(reward) else reward)
            for one, reward in zip(candidates, scores.total.tolist(), strict=True)
        ]
        records = (
            output_record(
                one.record, one.prompt, one.tools, scored[number * n : (number + 1) * n], self._settings
            )
            for number, one in enumerate(prompts)
        )
        return Completed(part, b"".join(as_json(one) + b"\n" for one in records if one), scores.failures)

    def _sample(self, prompts: list[Prompt], first: int) -> list[Episode]:
        """The random numbers depend only on the seed and each prompt's place in the input."""
        settings, n = self._settings, self._settings.n
        build.require_embedded(
            self._model, max(max(one.ids) for one in prompts), self._encoder.reference.decode
        )
        requests = [
            Request(
                np.array(one.ids),
                min(settings.max_new_tokens, self._context - len(one.ids)),
                key_of(settings.seed, "generate", place),
                n,
            )
            for place, one in enumerate(prompts, first)
        ]
        replies = self._generate(requests, settings.prompts_at_once)
        episodes = [Episode.of(requests[number // n].prompt, one) for number, one in enumerate(replies)]
        going = dict(enumerate(episodes, first * n))
        for number in range(settings.tools.max_turns if settings.tools.functions else 0):
            going = self._tools.answer(going)
            requests = self._tools.requests(going, number, settings.seed)
            for one, reply in zip(going.values(), self._generate(requests, settings.batch_size), strict=True):
                one.add(reply, trained=True)
        return episodes

    def _generate(self, requests: Sequence[Request], at_once: int) -> list[np.ndarray]:
        return self._generator.generate(requests, self._sampling, at_once, self._stop.reached)

    def _candidate(self, prompt: Prompt, episode: Episode) -> Candidate:
        ids = episode.reply.tolist()
        ended = ids[-1] in self._sampling.stop_ids
        text = self._stop.cut(whole := self._decode(ids[: len(ids) - ended]))
        truncated = not ended and text == whole
        if isinstance(prompt.prompt, str):
            return Candidate(text, text, truncated)
        # As text, a call's markers would not be the template's tokens when it is trained on.
        with_calls = self._calls.parse(text) if prompt.tools and not truncated and self._calls else None
        return Candidate(text, [*episode.earlier, with_calls or turn("assistant", text)], truncated)

    @functools.cached_property
    def _calls(self) -> CallFormat | None:
        try:
            return CallFormat(self._encoder)
        except UserError:  # The template writes calls in another way, so they stay text.
            return None


def _for_rewards(prompt: Prompt, episode: Episode, candidate: Candidate) -> Completion:
    metadata = {"record": prompt.record | prompt.for_rewards, "prompt": prompt.prompt, "tools": prompt.tools}
    return Completion(candidate.text, metadata, episode.completion.tolist(), episode.earlier)
