"""`train`: prepare what is missing, train or resume, and export."""

import math
import threading
from contextlib import suppress

from rayapp.cluster import connect
from rayapp.data.order.streaming import order_of
from rayapp.errors import Damaged, Diverged, Stopped, UserError
from rayapp.pipeline.advice import closing_notes, refusal, with_remedy
from rayapp.pipeline.checkpoint_models import holding_parents_checkpoint
from rayapp.pipeline.checkpoint_scorer import fit_and_score
from rayapp.pipeline.finished import (
    check_exports,
    forget_damaged_summary,
    must_export_again,
    repair_metrics,
    require_harmless_restart,
    set_changed_exports_aside,
)
from rayapp.pipeline.fitting import create_job, fit
from rayapp.pipeline.inputs import Inputs, require_reward_functions, where
from rayapp.pipeline.locating import keep_models, with_located_model
from rayapp.pipeline.memory_check import MemoryCheck
from rayapp.pipeline.recording import recording_run
from rayapp.pipeline.repairs import forgetting_repairs_once_saved, repairing
from rayapp.pipeline.signals import stop_on_signals
from rayapp.pipeline.stages import Stages, require_inputs
from rayapp.recipe import Recipe
from rayapp.recipe.extras import require_extras
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import Trackers, require_clients
from rayapp.runs.changes import change_to_past
from rayapp.runs.events import Event
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.metrics import metrics_faults
from rayapp.runs.results import RunResult
from rayapp.runs.start import Start


@repairing
def train(recipe: Recipe, local: bool, progress: Progress) -> RunResult:
    run = RunFolder.of(recipe)
    _warn_if_objective_edited(run, recipe, progress)
    # A finished and intact run needs no lease, so it may be in storage that is read-only.
    with suppress(Damaged):
        if run.result() and (result := _finished(recipe, Start.of(recipe))):
            check_exports(run, recipe, progress)
            stages = Stages(recipe, run, result)
            if not (stages.pending or metrics_faults(run, result.steps, finished=True)):
                progress.note(f"The run in {run.uri} has finished already.")
                return stages.complete(local, progress)
    with Lease(run, progress.note) as lease:
        forget_damaged_summary(run, progress)
        start = Start.of(recipe)
        result = _finished(recipe, start)
        with recording_run(start, lease, progress):
            if result and not must_export_again(start, recipe, progress):
                progress.note(f"The run in {run.uri} has finished already.")
            else:
                with holding_parents_checkpoint(start) as held:
                    result = _train(recipe, held, lease, progress, local)
            progress.status.enter("finishing")
            repair_metrics(run, result.steps, progress)
            return Stages(recipe, run, result).complete(local, progress)


def _warn_if_objective_edited(run: RunFolder, recipe: Recipe, progress: Progress) -> None:
    with suppress(Damaged):  # A new run has no run.json.
        now = recipe.train.objective_traits
        if now and (before := run.frozen().recipe.train.objective_traits) and before.source != now.source:
            progress.note(
                f"Warning: the module of {recipe.train.objective} has been edited since this run last trained. "
                "Its steps so far are kept. To start afresh, choose another name."
            )


def _finished(recipe: Recipe, start: Start) -> RunResult | None:
    """The run's result, if the recipe asks for no more. Refuses a recipe that may not continue the run."""
    if not (start.frozen and start.owner == start.run):
        return None
    if change := change_to_past(start.frozen, recipe, start.taken):
        raise refusal(change, start.run, start.frozen, recipe, start.taken)
    old, result = start.frozen.recipe, start.run.result()
    steps = order_of(recipe.model_copy(update={"data": old.data}), start.frozen.corpus).steps
    more_patient = (recipe.train.early_stop or math.inf) > (old.train.early_stop or 0)
    if result and (result.steps == steps or (result.stopped_early and not more_patient)):
        if (recipe.export, recipe.train.keep_best) == (old.export, old.train.keep_best):
            return result
        if not start.checkpoint:
            raise UserError(
                f"{start.run.uri} cannot be exported with another export.dtype or train.keep_best: its last checkpoint has been deleted. "
                "Use `rayapp export --dtype`."
            )
    if not start.checkpoint:
        raise UserError(f"{start.run.uri} cannot be extended: its last checkpoint has been deleted.")
    return None


def _train(recipe: Recipe, start: Start, lease: Lease, progress: Progress, local: bool) -> RunResult:
    run = start.run
    require_clients(recipe.tracking)
    require_extras(recipe)
    require_reward_functions(recipe)
    keep_models([recipe], progress.note)
    require_inputs(recipe)
    inputs = Inputs(recipe, start, progress)
    progress.note(f"Run folder: {where(run)}")

    with connect(
        run.path("logs"), local, progress.note, recipe.cluster, runs=1, batch_size=recipe.train.max_batch_size
    ) as cluster:
        memory = MemoryCheck(with_located_model(recipe), inputs.tokenizer, cluster.capacity(), progress.note)
        memory.require_fit()
        cluster.check_capacity()
        corpus = inputs.corpus(cluster)
        memory.require_fit(order_of(recipe, corpus))
        lease.require_held()
        if not start.owner:
            require_harmless_restart(run, recipe, corpus)
        set_changed_exports_aside(run, recipe, progress)
        job = create_job(recipe, corpus, start, lease.claim)
        progress.status.enter("starting")
        with (
            stop_on_signals(progress, threading.Event(), progress.status.resume_point) as stop,
            Trackers(progress.note) as trackers,
        ):
            tracked = trackers.open(recipe, run)

            def on_event(event: Event) -> None:
                lease.require_held()
                progress.show(event)
                tracked.add(event)

            try:
                with forgetting_repairs_once_saved(start):
                    if recipe.evaluate.every:
                        result = fit_and_score(job, cluster, on_event, stop)
                    else:
                        result = fit(job, cluster, on_event, stop)
            except Diverged as error:
                raise with_remedy(error, run, recipe) from None
            tracked.close("completed" if result else "paused")
    if result:
        for note in closing_notes(run, Frozen(recipe, corpus), result):
            progress.note(note)
        return result
    newest = run.checkpoints().newest()
    raise Stopped(newest.step if newest else start.taken)
