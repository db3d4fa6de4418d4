"""`train`: prepare what is missing, train or resume, and export."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rayapp import storage
from rayapp.api.fitting import fit
from rayapp.api.inputs import Inputs, storage_faults_explained, with_located_model
from rayapp.api.worker import Assignment
from rayapp.cluster import connect
from rayapp.data.batches import BatchReader
from rayapp.data.order import Order
from rayapp.errors import Stopped, UserError
from rayapp.recipe import Overrides, Recipe, RecipeLike, load_recipe
from rayapp.report.progress import Progress
from rayapp.runs.changes import require_same_past
from rayapp.runs.folder import RunFolder, RunResult
from rayapp.runs.lease import Lease
from rayapp.runs.metrics import inherit_metrics
from rayapp.runs.start import Start


def train(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> RunResult:
    """Train a recipe to its end, resuming the run of the same name if there is one.

    `recipe` is a YAML file or a mapping. `overrides` are "key.path=value" strings, or a mapping from
    key paths to values. With `local`, one worker runs in this process and Ray is not started.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    checked = load_recipe(recipe, overrides)
    with storage_faults_explained(), Progress(sys.stdout) as progress:
        run = RunFolder.of(checked)
        if run.result() and (result := _finished(checked, Start.of(checked))):
            progress.note(f"The run in {run.uri} has finished already.")
            return result
        with Lease(run, progress.note) as lease:
            start = Start.of(checked)
            return _finished(checked, start) or _train(checked, start, lease, progress, local)


def _finished(recipe: Recipe, start: Start) -> RunResult | None:
    """Also refuses a recipe that may not continue the run."""
    if not (start.frozen and start.owner == start.run):
        return None
    require_same_past(start.frozen, recipe, start.taken)
    same_data = recipe.model_copy(update={"data": start.frozen.recipe.data})
    if (result := start.run.result()) and result.steps == Order(same_data, start.frozen.corpus).steps:
        return result
    if not start.checkpoint:
        raise UserError(f"{start.run.uri} cannot be extended: its last checkpoint has been deleted.")
    return None


def _train(recipe: Recipe, start: Start, lease: Lease, progress: Progress, local: bool) -> RunResult:
    run, located = start.run, with_located_model(recipe)
    inputs = Inputs(recipe, start, progress)
    why_there = " (outside the job's temporary folder)" if storage.in_ray_job() else ""
    progress.note(f"Run folder: {run.uri}{why_there}")

    with connect(recipe, run.path("logs"), local, progress.note) as cluster:
        cluster.check_capacity()
        corpus = inputs.corpus(cluster)
        reader = BatchReader(recipe, corpus, run.tokens_folder)
        lease.require_held()
        branching = start.owner not in (None, run)
        if start.owner and branching:
            if reader.order.steps <= start.taken:
                raise UserError(
                    f"train.steps counts from step 1, so a branch needs more than {start.taken:,}."
                )
            inherit_metrics(start.owner, run, start.taken)
        run.freeze(recipe, corpus)

        def on_event(event: Any) -> None:
            lease.require_held()
            progress.show(event)

        assignment = Assignment(located, reader, run, lease.claim, start.checkpoint if branching else None)
        with _stop_on_signals(progress) as stop:
            if result := fit(cluster, assignment, on_event, stop):
                return result
    newest = run.checkpoints().newest()
    raise Stopped(newest.step if newest else start.taken)


@contextmanager
def _stop_on_signals(progress: Progress) -> Iterator[threading.Event]:
    """The first signal asks for a checkpoint. A second, or one before there is anything to save, interrupts."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        if stop.is_set() or not progress.training:
            raise KeyboardInterrupt
        stop.set()
        # Not from here: the signal may have come in the middle of a write to the same stream.
        message = "Stopping after a checkpoint. Press Ctrl-C again to quit without one."
        threading.Thread(target=progress.note, args=(message,)).start()

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, on_signal) for number in handled}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
