"""Completions that go on after calling a user's tools."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayapp.data.chat.turns import Turn, turn
from rayapp.data.permutation import key_of
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.generation.request import Request
from rayapp.objectives.tool_calls import CallFormat
from rayapp.objectives.user_calls import Outcome, TimedOut, call_all, default_concurrency
from rayapp.recipe.functions import load_function
from rayapp.recipe.objective_settings import Tools


@dataclass
class Episode:
    """A prompt and all that has followed it. Only the tokens that the model sampled are trained."""

    sequence: TokenSequence
    prompt_length: int
    reply: np.ndarray
    """The ids of the last reply."""
    earlier: list[Turn] = field(default_factory=list)
    """The replies with calls before it, and their results."""
    calls: int = 0
    failed_calls: int = 0

    @classmethod
    def of(cls, prompt: np.ndarray, reply: np.ndarray) -> "Episode":
        return cls(TokenSequence.continuing(prompt, reply), len(prompt), reply)

    @property
    def completion(self) -> np.ndarray:
        return self.sequence.ids[self.prompt_length :]

    def add(self, ids: np.ndarray, trained: bool) -> None:
        flags = np.append(self.sequence.trained, np.full(len(ids), trained))
        self.sequence = TokenSequence(np.append(self.sequence.ids, ids), flags)
        self.reply = ids if trained else self.reply


class ToolRunner:
    def __init__(
        self, settings: Tools, encoder: ChatEncoder, stop_ids: Sequence[int], max_new_tokens: int
    ) -> None:
        self._settings, self._encoder, self._format = settings, encoder, CallFormat(encoder)
        self._stop_ids, self._max_new_tokens = stop_ids, max_new_tokens
        self._functions = {name.partition(":")[2]: load_function(name, "tool") for name in settings.functions}
        self._concurrency = settings.concurrency or default_concurrency(*self._functions.values())

    def answer(self, episodes: dict[int, Episode]) -> dict[int, Episode]:
        """Runs the calls in each last reply, and adds the results. Returns those that now await another reply."""
        replies = {number: reply for number, one in episodes.items() if (reply := self._with_calls(one))}
        calls = [self._bound(**call["function"]) for one in replies.values() for call in one["tool_calls"]]
        outcomes = iter(call_all(calls, self._concurrency, self._settings.timeout).values())
        return {
            number: episodes[number]
            for number, reply in replies.items()
            if self._add_results(episodes[number], reply, [next(outcomes) for _ in reply["tool_calls"]])
        }

    def requests(self, episodes: dict[int, Episode], turn_number: int, *seed: int | None) -> list[Request]:
        """For the next reply of each. Its random numbers depend only on `seed`, its number and the turn."""
        return [
            Request(
                one.sequence.ids,
                self._max_new_tokens - len(one.completion),
                key_of(*seed, "after tools", number, turn_number),
            )
            for number, one in episodes.items()
        ]

    def _with_calls(self, episode: Episode) -> Turn | None:
        """A reply that was cut off calls nothing, and nor does one that leaves no room for a result."""
        *ids, last = episode.reply.tolist()
        if last not in self._stop_ids or len(episode.completion) >= self._max_new_tokens:
            return None
        return self._format.parse(self._encoder.decode_reply(ids, chat=True))

    def _bound(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        if name in self._functions:
            return functools.partial(self._functions[name], **copy.deepcopy(arguments))

        def unknown() -> None:
            raise LookupError(f"Tool {name} not found.")

        return unknown

    def _add_results(self, episode: Episode, reply: Turn, outcomes: list[Outcome]) -> bool:
        episode.calls += len(outcomes)
        episode.failed_calls += sum(one.error is not None for one in outcomes)
        results = list(map(_result_text, outcomes))
        try:
            ids = self._format.result_ids(reply, results)
        except Unreadable:  # Some templates refuse several calls at once.
            return False
        if len(episode.completion) + len(ids) >= self._max_new_tokens:
            return False
        episode.add(ids, trained=False)
        names = (call["function"]["name"] for call in reply["tool_calls"])
        episode.earlier += [reply, *(turn("tool", one) | {"name": next(names)} for one in results)]
        return True


def _result_text(outcome: Outcome) -> str:
    """The model reads an error too, as in TRL, since its own arguments are the usual cause."""
    value, error = outcome
    if error is not None:
        value = {"error": f"The tool {error}." if isinstance(error, TimedOut) else str(error)}
    return str(value).encode(errors="replace").decode()
