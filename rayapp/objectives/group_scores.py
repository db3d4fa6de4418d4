"""The rewards of a step's groups of completions, on which all workers stop or warn together.

P: prompts, G: completions of each.
"""

from collections.abc import Callable

import numpy as np

from rayapp.errors import RewardFailed, UserError
from rayapp.objectives.base import Collectives, MetricAccumulator
from rayapp.objectives.reward_functions import Completion, Rewards

MAX_UNSCORED_STEPS = 5


def advantages_of(rewards_PG: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the advantages and each group's standard deviation. A NaN reward is no part of its group."""
    scored_PG = ~np.isnan(rewards_PG)
    count_P1 = scored_PG.sum(1, keepdims=True)
    # Subtracting one of the rewards makes the advantages of equal rewards exactly zero.
    first_P1 = np.take_along_axis(rewards_PG, scored_PG.argmax(1, keepdims=True), 1)
    relative_PG = np.where(scored_PG, rewards_PG - first_P1, 0)
    centred_PG = scored_PG * (relative_PG - relative_PG.sum(1, keepdims=True) / np.maximum(count_P1, 1))
    std_P1 = np.sqrt(np.square(centred_PG).sum(1, keepdims=True) / np.maximum(count_P1 - 1, 1))
    return centred_PG / (std_P1 + 1e-4), std_P1[:, 0]


class _Streak:
    """Steps in a row in which something is amiss. It is worth a warning once, and again at 10 steps, 100 and so on."""

    def __init__(self) -> None:
        self._steps, self._warn_at = 0, 1

    def to_warn_of(self, step: int, amiss: bool) -> str:
        """Names the steps if it is time for a warning."""
        self._steps = self._steps + 1 if amiss else 0
        if self._steps < self._warn_at:
            return ""
        self._warn_at *= 10
        return f"step {step:,}" if self._steps == 1 else f"steps {step - self._steps + 1:,} to {step:,}"


class GroupScorer:
    METRICS = ("reward", "reward_std", "no_spread", "unscored")

    def __init__(self, rewards: Rewards, metrics: MetricAccumulator, note: Callable[[str], None]) -> None:
        self._rewards, self._metrics, self._note = rewards, metrics, note
        self._with_failures = self._unscored_in_a_row = 0
        self._no_spread, self._cut_off = _Streak(), _Streak()

    def score(
        self, completions: list[Completion], size: int, step: int | None, workers: Collectives
    ) -> np.ndarray:
        """The summed rewards by prompt, with NaN for those that are left out. Validation has no `step`."""
        try:
            scores, error = self._rewards.score(completions), ""
        except UserError as raised:
            scores, error = self._rewards.score([]), str(raised)
        rewards_PG = scores.total.reshape(-1, size)
        std_P, is_scored = advantages_of(rewards_PG)[1], ~np.isnan(scores.total)
        own = error, scores.failures, int(is_scored.sum()), bool(std_P.any())
        errors, failures, scored, spread = zip(*workers.gather(own), strict=True)
        if error := next(filter(None, errors), ""):
            raise RewardFailed(error)

        when = f"step {step:,}" if step else "a validation"
        self._report_failures([reason for some in failures for reason in some], when)
        if step:
            self._report_learning(step, any(scored), any(spread), next(filter(None, failures), [""])[0])
            self._metrics.add(reward_std=std_P, no_spread=std_P == 0)
        elif not any(scored):
            self._note(
                "Warning: no held-out completion of a source got a reward, so there is no validation loss."
            )
        each = {f"reward/{name}": one[~np.isnan(one)] for name, one in scores.by_name.items()}
        self._metrics.add(reward=scores.total[is_scored], unscored=~is_scored, **each)
        return rewards_PG

    def report_cut_off(self, step: int, any_finished: bool) -> None:
        if when := self._cut_off.to_warn_of(step, not any_finished):
            self._note(
                f"Warning: in {when}, every completion was cut off, so nothing is learnt under mask_truncated. "
                "Raise train.grpo.max_new_tokens."
            )

    def _report_failures(self, reasons: list[str], when: str) -> None:
        self._with_failures += bool(reasons)
        if reasons and self._with_failures in (1, 10, 100, 1000):
            self._note(
                f"Warning: {when} leaves out {len(reasons):,} of its completions, and the metric 'unscored' "
                f"follows that share. {reasons[0]}"
            )

    def _report_learning(self, step: int, scored: bool, spread: bool, failure: str) -> None:
        self._unscored_in_a_row = 0 if scored else self._unscored_in_a_row + 1
        if self._unscored_in_a_row == MAX_UNSCORED_STEPS:
            cause = failure or "Every reward returned None."
            raise RewardFailed(f"No completion of {MAX_UNSCORED_STEPS} steps in a row got a reward. {cause}")
        if when := self._no_spread.to_warn_of(step, scored and not spread):
            self._note(
                f"Warning: in {when}, no group's rewards have any spread, so nothing is learnt from them. The task "
                "may be too hard or too easy, or max_new_tokens too low. See the run's samples/ and the metric 'no_spread'."
            )
