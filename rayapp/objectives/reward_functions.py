"""The rewards of GRPO: each gives a number for every completion."""

import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rayapp.data.answers import expected_answer
from rayapp.data.chat.turns import Conversation, RawText, Side, turn
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError, brief
from rayapp.models.config import context_length, load_reward_config
from rayapp.models.inference import load_on_cpu
from rayapp.objectives.math_answers import gives_answer
from rayapp.objectives.reward import RewardModel
from rayapp.recipe.functions import load_function, raised_where
from rayapp.recipe.objective_settings import Reward

_BATCH_SIZE = 16


class Completion(NamedTuple):
    text: str
    metadata: dict[str, Any]
    """The prompt's `record`, the `prompt` itself as turns or text, and its `tools`."""


RewardFunction = Callable[[list[Completion]], list[float]]


def reward_function_of(
    reward: Reward, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> RewardFunction:
    if reward.model:
        return _ModelReward(reward.model, device, dtype, trust_remote_code)
    score = _checked(reward.function) if reward.function else _built_in(reward)
    return lambda completions: [float(score(one.text, one.metadata["record"])) for one in completions]


def _built_in(reward: Reward) -> Callable[[str, dict[str, Any]], bool]:
    if field := reward.numeric_answer:
        return lambda text, record: gives_answer(text, _expected(record, field, numeric=True))
    if name := reward.exact_match:
        return lambda text, record: text.strip() == _expected(record, name, numeric=False)
    pattern = re.compile(reward.pattern or "")
    return lambda text, _: bool(pattern.search(text))


def _expected(record: dict[str, Any], field: str, numeric: bool) -> str:
    try:
        return expected_answer(record, field, numeric)
    except Unreadable as error:  # A branch keeps records that were checked for other rewards.
        raise UserError(f"In the record {record!r:.80}, {error}.") from None


def _checked(name: str) -> Callable[[str, dict[str, Any]], Any]:
    function = load_function(name)

    def score(text: str, record: dict[str, Any]) -> Any:
        try:
            value = function(text, record)
        except Exception as error:
            raise UserError(
                f"The reward {name} raised {raised_where(error)} "
                f"for the completion {text!r:.80}: {brief(error)}"
            ) from None
        if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
            raise UserError(f"The reward {name} should return a finite number, not {value!r:.80}.")
        return value

    return score


class _ModelReward:
    """A reward model, unsharded on every worker. It uses its own tokenizer and chat template."""

    def __init__(
        self, location: str, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
    ) -> None:
        config = load_reward_config(location, trust_remote_code)
        model = load_on_cpu(location, trust_remote_code).requires_grad_(False)
        self._location, self._context = location, context_length(config)[1] or 0
        self._model = RewardModel(model.to(device), dtype)
        self._model.check_model()
        self._encoder = load_encoder(location, trust_remote_code)

    def __call__(self, completions: list[Completion]) -> list[float]:
        try:
            marked = [self._encoder.mark(_with_prompt(one), whole=True) for one in completions]
        except Unreadable as error:
            raise UserError(f"The reward model {self._location} cannot read a completion: {error}.") from None
        sequences = [TokenSequence.of(words[-self._context :]) for words in self._encoder.encode(marked)]
        batches = [sequences[start : start + _BATCH_SIZE] for start in range(0, len(sequences), _BATCH_SIZE)]
        return self._model.infer(lambda: torch.cat(list(map(self._model.scores, batches))).tolist())


def _with_prompt(completion: Completion) -> Side:
    prompt = completion.metadata["prompt"]
    if isinstance(prompt, str):
        return RawText(prompt, completion.text)
    return Conversation(
        [*prompt, turn("assistant", completion.text)], len(prompt), completion.metadata["tools"]
    )
