"""A sweep's trials on a terminal or in a log."""

from collections.abc import Sequence
from typing import Any

from rayapp.reporting.progress import Progress
from rayapp.reporting.text import table
from rayapp.runs.events import Started
from rayapp.sweeps.director import Director
from rayapp.sweeps.ledger import UNFINISHED, Trial
from rayapp.sweeps.results import as_text, describe, ranked

_FINAL_LINES = 40


class Board:
    def __init__(self, progress: Progress, keys: Sequence[str]) -> None:
        self._progress, self._keys = progress, keys

    def show(self, director: Director, name: str, event: Any) -> None:
        if isinstance(event, str):
            self._progress.note(f"{name}: {event}")
        elif isinstance(event, Started):
            resumed = f", from step {event.taken:,}" if event.taken else ""
            self._progress.note(f"{name} started: {describe(director.in_flight[name][0].values)}{resumed}")
        self._progress.board(
            lambda lines: f"{standings(director.trials, self._keys, lines - 1)}\n{_counts(director)}",
            lambda: "; ".join([*_positions(director), _counts(director)]),
        )

    def announce(self, trial: Trial) -> None:
        if trial.status == "skipped":
            self._progress.note(f"{trial.name} skipped: {describe(trial.values)}. {trial.reason}")
            return
        score = "" if trial.score is None else f", score {trial.score:.4f}"
        status = trial.status.replace("_", " ")
        self._progress.note(f"{trial.name} {status} at step {trial.steps:,}{score}. {trial.reason}".strip())


def standings(trials: Sequence[Trial], keys: Sequence[str], lines: int = _FINAL_LINES) -> str:
    """Best first. If not all fit, those that are under way do."""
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


def _positions(director: Director) -> list[str]:
    running = [(trial, plan) for trial, plan in director.in_flight.values() if trial.status == "running"]
    return [f"{trial.name} at step {trial.steps:,}/{plan.steps:,}" for trial, plan in running[:8]]


def _counts(director: Director) -> str:
    ended = sum(trial.status not in UNFINISHED for trial in director.trials)
    return f"{ended:,} ended, {len(director.in_flight):,} under way, {director.left:,} to come"
