"""Grid and random search: a list of trials that depends on the recipe alone."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rayapp.data.permutation import key_of
from rayapp.errors import UserError
from rayapp.recipe.sweep import MAX_TRIALS, Sweep
from rayapp.sweeps.folder import Trial, Values, identity
from rayapp.sweeps.ranges import points, value_at

DEFAULT_TRIALS = 12
_DRAWS_PER_TRIAL = 500
_MAX_MISSES = 10

SkipReason = Callable[[Values], str | None]


class Sampler:
    """Hands out the planned values that no trial has had yet."""

    def __init__(self, settings: Sweep, seed: int, skip_reason: SkipReason, trials: Sequence[Trial]) -> None:
        tried = {identity(trial.values) for trial in trials}
        planned = plan(settings, seed, skip_reason)
        if not trials and all(map(skip_reason, planned)):
            raise UserError(f"No trial of this sweep can be run. The first: {skip_reason(planned[0])}")
        self._untried = deque(values for values in planned if identity(values) not in tried)
        self.left = len(self._untried)
        """The most trials that are still to be sampled."""

    def sample(self, trials: Sequence[Trial]) -> Values | None:
        self.left -= 1
        return self._untried.popleft()


def plan(settings: Sweep, seed: int, skip_reason: SkipReason) -> list[Values]:
    """Each point of the grid in turn, with random values for the keys that are not on it."""
    grid = _grid(settings)
    drawn = [key for key in settings.parameters if key not in grid[0]]
    if not drawn:
        return grid[: settings.trials]
    planned: dict[str, Values] = {}
    misses = 0
    for number in range(settings.trials or math.ceil(DEFAULT_TRIALS / len(grid)) * len(grid)):
        point = grid[number % len(grid)]
        for draw in range(_DRAWS_PER_TRIAL):
            values = {
                key: point[key] if key in point else value_at(span, key_of(seed, number, draw, key) / 2**64)
                for key, span in settings.parameters.items()
            }
            if identity(values) not in planned and not skip_reason(values):
                planned[identity(values)] = values
                break
        else:
            if (misses := misses + 1) >= max(_MAX_MISSES, len(grid)):
                break
    return list(planned.values()) or [values]


def _grid(settings: Sweep) -> list[Values]:
    """Coarse points come first: ASHA saves most when a good trial is early, and a limit may cut the rest."""
    spans = {key: span for key, span in settings.parameters.items() if span.grid or settings.search == "grid"}
    listed = math.prod(len(span.listed) for span in spans.values() if span.listed)
    ranges = sum(not span.listed for span in spans.values())
    each = max(2, int(((settings.trials or DEFAULT_TRIALS) / listed) ** (1 / max(ranges, 1)) + 1e-9))
    if listed * each**ranges > MAX_TRIALS:
        raise UserError(f"sweep: the grid has over {MAX_TRIALS:,} points. Use random search.")
    axes = [_with_depths(points(span, each)) for span in spans.values()]
    ordered = sorted(itertools.product(*axes), key=lambda point: sum(depth for depth, _ in point))
    return [{key: value for key, (_, value) in zip(spans, point, strict=True)} for point in ordered]


def _with_depths(values: list[Any], depth: int = 0) -> list[tuple[int, Any]]:
    """Pair each value with its depth in a binary search."""
    if not values:
        return []
    middle = (len(values) - 1) // 2
    before, after = (_with_depths(half, depth + 1) for half in (values[:middle], values[middle + 1 :]))
    return [*before, (depth, values[middle]), *after]
