"""A sweep's trials on a terminal or in a log."""

from collections.abc import Sequence

from rayapp.reporting.progress import Progress
from rayapp.reporting.text import table
from rayapp.runs.events import Event, Started
from rayapp.sweeps.folder import UNFINISHED, Trial
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.results import as_text, describe, ranked

_FINAL_LINES = 40


def show_event(progress: Progress, scheduler: RecipeScheduler, name: str, event: Event) -> None:
    if isinstance(event, str):
        progress.note(f"{name}: {event}")
    elif isinstance(event, Started):
        progress.training = True
        resumed = f", from step {event.taken:,}" if event.taken else ""
        progress.note(f"{name} started: {describe(scheduler.in_flight[name].values)}{resumed}")
    keys = list(scheduler.planner.space.parameters)
    progress.show_live(
        lambda lines: f"{leaderboard(scheduler.trials, keys, lines - 1)}\n{_counts(scheduler)}",
        lambda: "; ".join([*_positions(scheduler), _counts(scheduler)]),
    )


def show_end(progress: Progress, trial: Trial) -> None:
    if trial.status == "skipped":
        progress.note(f"{trial.name} skipped: {describe(trial.values)}. {trial.reason}")
        return
    score = "" if trial.score is None else f", score {trial.score:.4f}"
    status = trial.status.replace("_", " ")
    progress.note(f"{trial.name} {status} at step {trial.steps:,}{score}. {trial.reason}".strip())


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


def _positions(scheduler: RecipeScheduler) -> list[str]:
    running = [trial for trial in scheduler.in_flight.values() if trial.status == "running"]
    return [f"{one.name} at step {one.steps:,}/{scheduler.plans[one.name].steps:,}" for one in running[:8]]


def _counts(scheduler: RecipeScheduler) -> str:
    ended = sum(trial.status not in UNFINISHED for trial in scheduler.trials)
    return f"{ended:,} ended, {len(scheduler.in_flight):,} under way, {scheduler.left:,} to come"
