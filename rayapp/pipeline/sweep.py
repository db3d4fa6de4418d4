"""Run a sweep: tokenize once, run the trials, and write the best recipe."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.cluster.local import LocalCluster
from rayapp.data.curate.outcome import NothingLeft
from rayapp.data.shards.corpus import Corpus
from rayapp.data.shards.shard_file import Footer
from rayapp.errors import Damaged, SweepStopped, UserError
from rayapp.evaluation.harness.task import HarnessTask
from rayapp.pipeline.fitting import inputs_of
from rayapp.pipeline.inputs import (
    Inputs,
    model_refusals,
    require_parents_weights_fit,
    require_reward_functions,
    where,
)
from rayapp.pipeline.locating import keep_models, with_located_model
from rayapp.pipeline.measuring import measure
from rayapp.pipeline.recording import SweepRecording
from rayapp.pipeline.report import write_report
from rayapp.pipeline.signals import stop_on_signals
from rayapp.pipeline.trials import RecipeSearch
from rayapp.recipe import Recipe
from rayapp.recipe.extras import require_extras
from rayapp.recipe.section import suggestion
from rayapp.recipe.sweep import MAX_TRIALS, Sweep
from rayapp.reporting.leaderboard import leaderboard
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import Trackers, require_clients
from rayapp.runs.exports import check_export
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps import results
from rayapp.sweeps.folder import UNFINISHED, FrozenSweep, SweepFolder, Values, identity
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.samplers import DEFAULT_TRIALS
from rayapp.sweeps.space import Space, ranking_settings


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


def run_sweep(space: Space, progress: Progress, local: bool) -> SweepResult:
    require_clients(space.base.tracking)
    require_extras(space.base)
    require_reward_functions(space.base)
    if space.task:
        _require_ranking_task(space.base, space.task)
        progress.note(f"Trials are ranked by their model's {space.task}, so each runs to its end.")
    sweep = SweepFolder(RunFolder.of(space.base))
    if storage.exists(sweep.ladder_file) and sweep.trials():
        raise UserError(f"{sweep.folder.uri} is a ladder. Resume it with `rayapp scaling`, or add name=NAME.")
    with Lease(sweep.folder, progress.note) as lease, SweepRecording(lease, progress) as recording:
        storage.remove(sweep.ladder_file)  # Of a ladder that was refused before its first trial.
        if keys := space.keys_that_change_validation():
            progress.note(f"Held-out rows differ with {', '.join(keys)}, which adds noise to the scores.")
        _, scheduler = run_trials(space, sweep, lease, recording, progress, local)
        progress.end()
        return _write_results(scheduler, progress)


def run_trials(
    space: Space,
    sweep: SweepFolder,
    lease: Lease,
    recording: SweepRecording,
    progress: Progress,
    local: bool,
    new_search: Callable[..., RecipeSearch] = RecipeSearch,
) -> tuple[TrialPlanner, RecipeScheduler]:
    """Tokenize what is missing, and run the trials that have not ended."""
    base, folder, most_at_once = space.base, sweep.folder, _most_at_once(space.settings)
    frozen = sweep.frozen() if sweep.trials() else FrozenSweep(base, {})
    space.require_comparable(frozen.recipe)
    keep_models(space.recipe_for_each_value(), progress.note)
    space.require_valid_models(functools.partial(_model_errors, folder))
    recording.begin()
    inputs, shared = _inputs(space, frozen, folder, progress)
    progress.note(f"Sweep folder: {where(folder)}")

    with connect(
        folder.path("logs"),
        local,
        progress.note,
        base.cluster,
        runs=most_at_once,
        batch_size=base.train.max_batch_size,
    ) as cluster:
        if any(one.pending_shards for one in inputs.values()):
            cluster.check_capacity()
        corpora = frozen.corpora | _corpora(inputs, bool(base.data.split_shares[1]), cluster, progress)

        def select(values: Values) -> Corpus:
            """On the driver, since the trials hold the cluster. The signals are stored, so no text is read."""
            recipe = space.recipe(values)
            own = Inputs(recipe, Start.first(recipe, folder), progress, also_curated=space.curated_sources())
            corpus = own.corpus(LocalCluster(base.cluster))
            if sweep.exists():
                sweep.freeze(
                    FrozenSweep(base.continuing(frozen.recipe), corpora | {identity(values): corpus})
                )
            return corpus

        planner = TrialPlanner(space, corpora, select if space.curated_sources() else None)
        with Trackers(progress.note) as trackers:
            search = new_search(sweep, planner, frozen.recipe, lease, progress, trackers, recording.writer)
            lease.require_held()
            sweep.freeze(FrozenSweep(base.continuing(frozen.recipe), corpora))
            if search.has_more:
                progress.status.enter("starting")
                with stop_on_signals(progress, search.interrupted, search.resume_points):
                    cluster.search(search, min(most_at_once, search.left), shared)
    if not search.interrupted.is_set():
        progress.status.enter("finishing")
    return planner, search


def _require_ranking_task(recipe: Recipe, name: str) -> None:
    try:
        task = HarnessTask(ranking_settings(recipe, name))
    except UserError as error:
        given = name.partition("/")[0]
        hint = suggestion(given, recipe.data.sources)
        raise UserError(f"sweep.rank_by: there is no source {given!r}.{hint} As a task: {error}") from None
    task.require_metric("sweep.rank_by", name)


def _model_errors(folder: RunFolder, recipes: list[Recipe]) -> list[str | None]:
    errors = model_refusals(recipes, folder.tokens_folder)
    for number, recipe in enumerate(recipes):
        try:
            require_parents_weights_fit(recipe, Start.first(recipe, folder))
        except UserError as error:
            errors[number] = str(error)
    return errors


def _most_at_once(settings: Sweep) -> int:
    if settings.concurrency != "auto":
        return settings.concurrency
    # Optuna learns nothing from trials that are still running.
    return max(1, (settings.trials or DEFAULT_TRIALS) // 2) if settings.search == "optuna" else MAX_TRIALS


def _inputs(
    space: Space, frozen: FrozenSweep, folder: RunFolder, progress: Progress
) -> tuple[dict[str, Inputs], list[str]]:
    """The inputs of each way of tokenizing, and the folders that every node must see."""
    inputs, shared = {}, []
    for values in space.tokenizations():
        try:
            recipe = space.recipe(values)
        except UserError:  # These values do not go together, so their trials are skipped.
            continue
        start = Start.first(recipe, folder)
        shared += inputs_of(with_located_model(recipe), start.checkpoint)
        if corpus := frozen.corpora.get(identity(values)):
            start = Start(folder, frozen=Frozen(recipe, corpus))
        inputs[identity(values)] = Inputs(recipe, start, progress, also_curated=space.curated_sources())
    return inputs, shared


def _corpora(
    inputs: dict[str, Inputs], splits: bool, cluster: Cluster, progress: Progress
) -> dict[str, Corpus]:
    """The text is measured once for all trials, and a shard that several share is tokenized once."""
    measure([one.measuring for one in inputs.values() if one.measuring], cluster, progress)
    corpora, written = {}, dict[str, Footer]()
    for key, one in inputs.items():
        with suppress(NothingLeft):  # Its trials are skipped, with that reason.
            corpora[key] = one.corpus(cluster, written)
    curated = [
        source for corpus in corpora.values() for source in corpus.sources.items() if source[1].curation
    ]
    by_rows = Counter(
        name for name, _ in {(name, one.content) for name, one in curated if not one.validation}
    )
    for name in (name for name, selections in by_rows.items() if selections > 1 and splits):
        progress.note(
            f"Warning: {name} has too few documents to hold one out, so its held-out rows differ between trials."
        )
    return corpora


def _write_results(scheduler: RecipeScheduler, progress: Progress) -> SweepResult:
    sweep, planner, trials = scheduler.folder, scheduler.planner, scheduler.trials
    parameters = planner.space.parameters
    for trial in trials:
        scheduler.remove_checkpoints(trial)
    results.write_table(sweep, list(parameters), trials)
    progress.note(leaderboard(trials, list(parameters)))
    unfinished = bool(scheduler.left) or any(trial.status in UNFINISHED for trial in trials)
    if unfinished and scheduler.interrupted.is_set():
        raise SweepStopped(sum(trial.steps for trial in trials))

    best = results.best_of(trials)
    best_recipe = best and results.write_best(sweep, planner, best)
    write_report([sweep.folder])
    if not (best and best_recipe):
        raise UserError(_why_no_best(scheduler))
    warnings = ["The time is up. To go on, raise sweep.minutes and run the sweep again."] * unfinished
    warnings += [*results.search_warnings(parameters, trials), *results.blend_warnings(planner, best)]
    try:
        if (run := sweep.run_of(best)).result():
            check_export(run.path("model"))
    except Damaged as error:
        warnings.append(f"{error.finding} To make the best trial's model again, train {best_recipe}.")
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    progress.note(f"Best: {best.name}, with {results.describe(best.values)}")
    public = {
        one.name: TrialResult(one.name, sweep.run_of(one).uri, one.status, one.steps, one.score, one.values)
        for one in trials
    }
    return SweepResult(sweep.folder.uri, best_recipe, public[best.name], list(public.values()), warnings)


def _why_no_best(scheduler: RecipeScheduler) -> str:
    if scheduler.out_of_time:
        return "The time was up before any trial had a score. Raise sweep.minutes and run the sweep again."
    first = next((trial for trial in scheduler.trials if trial.status != "skipped"), scheduler.trials[0])
    return f"No trial has a score. The first, with {results.describe(first.values)}: {first.reason}"
