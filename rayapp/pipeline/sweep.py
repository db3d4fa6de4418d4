"""`sweep`: tokenize once, run trials, and write the best recipe."""

import functools
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayapp.cluster import connect
from rayapp.errors import Damaged, SweepStopped, UserError
from rayapp.pipeline.fitting import inputs_of
from rayapp.pipeline.inputs import (
    Inputs,
    model_refusals,
    require_reward_functions,
    storage_faults_explained,
    where,
    with_located_model,
)
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.report import report
from rayapp.pipeline.signals import stop_on_signals
from rayapp.pipeline.trials import RecipeSearch
from rayapp.recipe import Draft, Overrides, Recipe, RecipeLike
from rayapp.recipe.sweep import MAX_TRIALS, Sweep
from rayapp.reporting.board import standings
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import Trackers, require_clients
from rayapp.runs.exports import check_export
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps import results
from rayapp.sweeps.changes import require_comparable
from rayapp.sweeps.director import Director
from rayapp.sweeps.ledger import UNFINISHED, FrozenSweep, Ledger, identity
from rayapp.sweeps.plans import Plans
from rayapp.sweeps.proposals import DEFAULT_TRIALS
from rayapp.sweeps.space import Space


@dataclass(frozen=True)
class TrialResult:
    name: str
    folder: str
    status: str
    steps: int
    score: float | None
    values: dict[str, Any]


@dataclass(frozen=True)
class SweepResult:
    folder: str
    best_recipe: str
    """The path of best.yaml."""
    best: TrialResult
    trials: list[TrialResult]
    warnings: list[str]


@repairing
def sweep(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> SweepResult:
    """Search the recipe's `sweep.parameters`, or else its learning rate, resuming a sweep of the same name.

    With `local`, trials run one after another in this process and Ray is not started.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    space = Space(Draft.read(recipe).overridden(overrides))
    require_clients(space.base.tracking)
    require_reward_functions(space.base)
    ledger = Ledger(RunFolder.of(space.base))
    with (
        storage_faults_explained(),
        Progress(sys.stdout) as progress,
        Lease(ledger.folder, progress.note) as lease,
    ):
        if keys := space.keys_that_move_validation():
            progress.note(f"Held-out rows differ with {', '.join(keys)}, which adds noise to the scores.")
        plans, director = run_trials(space, ledger, lease, progress, local)
        progress.end()
        return _conclude(ledger, plans, director, progress)


def run_trials(
    space: Space, ledger: Ledger, lease: Lease, progress: Progress, local: bool
) -> tuple[Plans, Director]:
    """Those that are still to be run."""
    base, folder, most_at_once = space.base, ledger.folder, _most_at_once(space.settings)
    frozen = ledger.frozen() if ledger.trials() else FrozenSweep(base, {})
    require_comparable(frozen.recipe, base)
    space.require_sound_models(functools.partial(_refusals, folder))
    inputs, shared = _inputs(space, frozen, folder, progress)
    progress.note(f"Sweep folder: {where(folder)}")

    with connect(base, folder.path("logs"), local, progress.note, most_at_once) as cluster:
        if any(one.pending_shards for one in inputs.values()):
            cluster.check_capacity()
        corpora = frozen.corpora | {key: one.corpus(cluster) for key, one in inputs.items()}
        plans = Plans(space, corpora)
        with Trackers(progress.note) as trackers:
            trials = RecipeSearch(ledger, plans, frozen.recipe, lease, progress, trackers)
            lease.require_held()
            ledger.freeze(FrozenSweep(base.continuing(frozen.recipe), corpora))
            if trials.has_more:
                with stop_on_signals(progress, trials.director.interrupted):
                    cluster.search(trials, min(most_at_once, trials.director.left), shared)
    return plans, trials.director


def _refusals(folder: RunFolder, recipes: list[Recipe]) -> list[str | None]:
    refusals = model_refusals(recipes, folder.tokens_folder)
    for number, recipe in enumerate(recipes):
        try:
            Start.first(recipe, folder)
        except UserError as error:
            refusals[number] = str(error)
    return refusals


def _most_at_once(settings: Sweep) -> int:
    if settings.concurrency != "auto":
        return settings.concurrency
    # Optuna learns nothing from trials that are still running.
    return max(1, (settings.trials or DEFAULT_TRIALS) // 2) if settings.search == "optuna" else MAX_TRIALS


def _inputs(
    space: Space, frozen: FrozenSweep, folder: RunFolder, progress: Progress
) -> tuple[dict[str, Inputs], list[str]]:
    """For each way of tokenizing, and the folders that every node must see."""
    inputs, shared = {}, []
    for values in space.tokenizations():
        recipe = None
        with suppress(UserError):  # Values that do not go together, whose trials are skipped.
            recipe = space.recipe(values)
        if recipe is None:
            continue
        start = Start.first(recipe, folder)
        shared += inputs_of(with_located_model(recipe), start.checkpoint)
        if corpus := frozen.corpora.get(identity(values)):
            start = Start(folder, frozen=Frozen(recipe, corpus))
        inputs[identity(values)] = Inputs(recipe, start, progress)
    return inputs, shared


def _conclude(ledger: Ledger, plans: Plans, director: Director, progress: Progress) -> SweepResult:
    trials, keys = director.trials, list(plans.space.parameters)
    for trial in trials:
        director.tidy(trial)
    results.write_table(ledger, keys, trials)
    progress.note(standings(trials, keys))
    unfinished = bool(director.left) or any(trial.status in UNFINISHED for trial in trials)
    if unfinished and director.interrupted.is_set():
        raise SweepStopped(sum(trial.steps for trial in trials))

    best = results.best_of(trials)
    best_recipe = best and results.write_best(ledger, plans, best)
    report(ledger.folder.uri)
    if not (best and best_recipe):
        raise UserError(_why_no_best(director))
    warnings = [*results.doubts(plans.space.parameters, trials), *results.doubts_about_blend(plans, best)]
    try:
        if (run := ledger.run_of(best)).result():
            check_export(run.path("model"))
    except Damaged as error:
        warnings.append(f"{error.finding} To make the best trial's model again, train {best_recipe}.")
    if unfinished:
        warnings.insert(0, "The time is up. To go on, raise sweep.minutes and run the sweep again.")
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    progress.note(f"Best: {best.name}, with {results.describe(best.values)}")
    public = {
        one.name: TrialResult(one.name, ledger.run_of(one).uri, one.status, one.steps, one.score, one.values)
        for one in trials
    }
    return SweepResult(ledger.folder.uri, best_recipe, public[best.name], list(public.values()), warnings)


def _why_no_best(director: Director) -> str:
    if director.out_of_time:
        return "The time was up before any trial had a score. Raise sweep.minutes and run the sweep again."
    first = next((trial for trial in director.trials if trial.status != "skipped"), director.trials[0])
    return f"No trial has a score. The first, with {results.describe(first.values)}: {first.reason}"
