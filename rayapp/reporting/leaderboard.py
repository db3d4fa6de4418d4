"""A sweep's trials as a table for a terminal."""

from collections.abc import Sequence

from rayapp.reporting.text import table
from rayapp.sweeps.folder import UNFINISHED, Trial
from rayapp.sweeps.results import as_text, ranked

_FINAL_LINES = 40


def leaderboard(trials: Sequence[Trial], keys: Sequence[str], lines: int = _FINAL_LINES) -> str:
    """A table with the best trial first. If not all fit, unfinished trials are kept before the others."""
    order = ranked(trials)
    room = len(order) if len(order) < lines else lines - 2
    shown = {trial.name for trial in sorted(order, key=lambda one: one.status not in UNFINISHED)[:room]}
    rows = [
        [
            trial.name,
            trial.status,
            f"{trial.steps:,}",
            "" if trial.score is None else f"{trial.score:.4f}",
            *(f"{as_text(trial.values[key]):.40}" for key in keys),
        ]
        for trial in order
        if trial.name in shown
    ]
    more = f"\nand {len(order) - room:,} more" if room < len(order) else ""
    return table(["trial", "status", "steps", "score", *keys], rows) + more
