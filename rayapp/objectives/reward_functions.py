"""Rewards: each gives a number for every completion."""

import copy
import functools
import inspect
import itertools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rayapp.data.answers import expected_answer
from rayapp.data.chat.turns import Conversation, RawText, Side, Turn, turn
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError, brief
from rayapp.models.config import context_length, load_reward_config
from rayapp.models.inference import load_on_cpu
from rayapp.objectives.math_answers import gives_answer
from rayapp.objectives.reward import RewardModel
from rayapp.objectives.user_calls import Outcome, TimedOut, call_all, default_concurrency
from rayapp.recipe.functions import load_function, raised_where
from rayapp.recipe.objective_settings import Reward

_BATCH_SIZE = 16
_VAR_KEYWORD = inspect.Parameter.VAR_KEYWORD


class TrainerState(NamedTuple):
    """Two fields of transformers' class, by which a reward may follow a schedule."""

    global_step: int = 0
    """The steps taken. A validation gets `max_steps`, so that all validations measure the same."""
    max_steps: int = 0


class Completion(NamedTuple):
    text: str
    """With tools, the last reply."""
    metadata: dict[str, Any]
    """The prompt's `record`, the `prompt` itself as turns or text, and its `tools`."""
    ids: Sequence[int] = ()
    earlier: Sequence[Turn] = ()
    """The calls of tools and their results, between the prompt and `text`."""
    trainer_state: TrainerState = TrainerState()

    @property
    def turns(self) -> list[Turn]:
        return [*self.earlier, turn("assistant", self.text)]


class Skipped(NamedTuple):
    """In place of a score, after a failure under `on_error: skip`."""

    reason: str


Score = float | Skipped | None
"""None means that the reward does not apply to this completion."""
RewardFunction = Callable[[list[Completion]], Sequence[Score]]


class Scores(NamedTuple):
    total: np.ndarray
    """Each completion's weighted sum. It is NaN if one of its rewards was skipped, or if none applies."""
    by_name: dict[str, np.ndarray]
    """Before the weights. NaN where a reward gave no number."""
    failures: list[str]
    """A reason for each completion that was skipped."""


class Rewards:
    """Several rewards and their weighted sum. A failure that is not skipped raises a UserError."""

    def __init__(
        self, rewards: Mapping[str, Reward], device: torch.device, dtype: torch.dtype, trust_remote_code: bool
    ) -> None:
        self._rewards = rewards
        self._functions = {
            name: reward_function_of(one, device, dtype, trust_remote_code) for name, one in rewards.items()
        }

    def score(self, completions: list[Completion]) -> Scores:
        """The completions of one prompt must be neighbours."""
        total, applies = np.zeros(len(completions)), np.zeros(len(completions), bool)
        by_name, failures = {}, dict[int, str]()
        for name, function in self._functions.items():
            scores = function(completions) if completions else []
            failures = {n: one.reason for n, one in enumerate(scores) if isinstance(one, Skipped)} | failures
            by_name[name] = np.array([one if isinstance(one, float) else np.nan for one in scores])
            total += self._rewards[name].weight * np.nan_to_num(by_name[name])
            applies |= ~np.isnan(by_name[name])
        applies[list(failures)] = False
        return Scores(np.where(applies, total, np.nan), by_name, list(failures.values()))


def reward_function_of(
    reward: Reward, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> RewardFunction:
    if reward.model:
        return _ModelReward(reward.model, device, dtype, trust_remote_code)
    if reward.function:
        return _UsersReward(reward.function, reward)
    score = _built_in(reward)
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


class _UsersReward:
    """A function of one completion and its record, or with TRL's signature of lists of them."""

    def __init__(self, name: str, settings: Reward) -> None:
        self._name, self._settings, self._function = name, settings, load_function(name)
        self._signature = _batched_signature(self._function)
        if settings.groups_per_call != 1 and not self._signature:
            raise UserError(f"The reward {name} has no argument 'completions', and so no 'groups_per_call'.")

    def __call__(self, completions: list[Completion]) -> list[Score]:
        settings, batches = self._settings, self._batches(completions)
        scores: dict[int, list[Score]] = {}

        def stops(number: int, outcome: Outcome) -> bool:
            scores[number] = self._scores(batches[number], outcome)
            return settings.on_error == "stop" and isinstance(scores[number][0], Skipped)

        concurrency = settings.concurrency or default_concurrency(self._function)
        made = call_all(list(map(self._call_on, batches)), concurrency, settings.timeout, stops)
        in_order = [score for number in made for score in scores[number]]
        for score in in_order:
            if isinstance(score, Skipped) and settings.on_error == "stop":
                raise UserError(score.reason)
        return in_order

    def _batches(self, completions: list[Completion]) -> list[list[Completion]]:
        if not self._signature:
            return [[one] for one in completions]
        groups = [list(group) for _, group in itertools.groupby(completions, lambda one: one.metadata)]
        size = self._settings.groups_per_call or len(groups)
        return [list(itertools.chain(*groups[start : start + size])) for start in range(0, len(groups), size)]

    def _call_on(self, batch: list[Completion]) -> Callable[[], Any]:
        """The function gets copies, since what it changes would reach the other calls and the batch's hash."""
        batch = [copy.deepcopy(one) for one in batch]
        if not self._signature:
            return functools.partial(self._function, batch[0].text, batch[0].metadata["record"])
        records, prompts = ([one.metadata[key] for one in batch] for key in ("record", "prompt"))
        parameters = self._signature.parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        # Records may differ in their fields. As in a table, what one lacks is None.
        fields = dict.fromkeys(
            key for key in itertools.chain(*records) if key not in ("prompt", "completion")
        )
        given = {key: [record.get(key) for record in records] for key in fields} | {
            "prompts": prompts,
            "completions": [
                one.text if isinstance(one.metadata["prompt"], str) else one.turns for one in batch
            ],
            "completion_ids": [list(one.ids) for one in batch],
            "trainer_state": batch[0].trainer_state,
        }
        if not any(one.kind == one.VAR_KEYWORD for one in parameters):
            given = {one.name: given[one.name] for one in named if one.name in given}
        return functools.partial(self._function, **given)

    def _scores(self, batch: list[Completion], outcome: Outcome) -> list[Score]:
        value, error = outcome
        which = f"for the completion {batch[0].text!r:.80}" + f" and {len(batch) - 1} more" * (len(batch) > 1)
        if isinstance(error, TimedOut):
            problem = f"{error} {which}."
        elif error:
            problem = f"raised {raised_where(error)} {which}: {brief(error)}"
        elif not self._signature:
            if _is_finite(value):
                return [float(value)]
            problem = f"should return a finite number, not {value!r:.80}."
        else:
            values = value.tolist() if hasattr(value, "tolist") else value
            if not (isinstance(values, list | tuple) and len(values) == len(batch)):
                problem = f"should return a list of {len(batch)}, one for each completion, not {value!r:.80}."
            elif wrong := [one for one in values if not (one is None or _is_finite(one))]:
                problem = f"should return finite numbers or None, not {wrong[0]!r:.80}."
            else:
                return [None if one is None else float(one) for one in values]
        return [Skipped(f"The reward {self._name} {problem}")] * len(batch)


def _batched_signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """The signature of a function that takes lists, by name, as in TRL."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Compiled code may have none.
        return None
    names = signature.parameters
    by_name = {"completions", "completion_ids"} & names.keys() and "record" not in names
    return signature if by_name or [one.kind for one in names.values()] == [_VAR_KEYWORD] else None


def _is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)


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
    return Conversation([*prompt, *completion.turns], len(prompt), completion.metadata["tools"])
