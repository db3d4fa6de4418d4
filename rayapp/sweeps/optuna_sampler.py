"""Optuna's TPE. Each sample is drawn from the stored trials, so there is no study to store."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from rayapp.data.permutation import key_of
from rayapp.recipe.sweep import Range, Sweep
from rayapp.sweeps.folder import UNFINISHED, UNSCORED, Trial, Values, identity
from rayapp.sweeps.ranges import contains, ends, integer_range, rounded
from rayapp.sweeps.samplers import DEFAULT_TRIALS, Sampler, SkipReason

_TRIES = 30


class OptunaSampler(Sampler):
    def __init__(self, settings: Sweep, seed: int, skip_reason: SkipReason, trials: Sequence[Trial]) -> None:
        self._spans, self._seed, self._skip_reason = settings.parameters, seed, skip_reason
        self._distributions = {key: _distribution(span) for key, span in self._spans.items()}
        total = settings.trials or DEFAULT_TRIALS
        # Random search makes the first trials, and any for which TPE finds nothing new that is allowed.
        self._startup_trials = min(10, max(3, total // 3))
        choices = {key: Range(choice=span.grid) if span.grid else span for key, span in self._spans.items()}
        at_random = settings.model_copy(update={"parameters": choices, "search": "random", "trials": total})
        super().__init__(at_random, seed, skip_reason, trials)
        self.left = max(0, total - len(self._within_ranges(trials)))

    def sample(self, trials: Sequence[Trial]) -> Values | None:
        known, tried = self._within_ranges(trials), {identity(trial.values) for trial in trials}
        values = self._ask(known, tried) if len(known) >= self._startup_trials else None
        while values is None and self._untried:
            if (drawn := self._untried.popleft()) and identity(drawn) not in tried:
                values = drawn
        self.left = self.left - 1 if values else 0
        return values

    def _ask(self, known: list[Trial], tried: set[str]) -> Values | None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = key_of(self._seed, len(tried)) % 2**32
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, constant_liar=True, seed=seed)
            study = optuna.create_study(sampler=sampler)
            study.add_trials(map(self._as_optuna_trial, known))
            for _ in range(_TRIES):
                asked = study.ask(self._distributions)
                values = {key: _value(span, asked.params[key]) for key, span in self._spans.items()}
                if identity(values) not in tried and not self._skip_reason(values):
                    return values
                study.tell(asked, math.inf)
        return None

    def _within_ranges(self, trials: Sequence[Trial]) -> list[Trial]:
        spans = self._spans.items()
        return [one for one in trials if all(contains(span, one.values[key]) for key, span in spans)]

    def _as_optuna_trial(self, trial: Trial) -> FrozenTrial:
        outcome: dict[str, Any]
        if trial.status in UNFINISHED:
            outcome = {"state": TrialState.RUNNING}
        elif trial.status == "stopped":  # TPE ranks these by how far they got, and then by their score.
            outcome = {"state": TrialState.PRUNED, "intermediate_values": trial.rungs}
        else:
            outcome = {"value": math.inf if trial.status in UNSCORED else trial.score}
        params = {
            key: span.listed.index(trial.values[key]) if span.listed else trial.values[key]
            for key, span in self._spans.items()
        }
        return create_trial(params=params, distributions=self._distributions, **outcome)


def _distribution(span: Range) -> BaseDistribution:
    if span.listed:  # By position, since a value may be a list or a mapping.
        return CategoricalDistribution(range(len(span.listed)))
    if numbers := integer_range(span):
        return IntDistribution(numbers[0], numbers[-1], step=numbers.step)
    return FloatDistribution(*ends(span), log=bool(span.loguniform))


def _value(span: Range, asked: Any) -> Any:
    if span.listed:
        return span.listed[asked]
    return asked if span.integers else rounded(span, asked)
