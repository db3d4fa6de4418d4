"""`train`: prepare what is missing, train or resume, and export."""

import functools
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rayapp import storage
from rayapp.api.inputs import Inputs, storage_faults_explained, with_located_model
from rayapp.api.worker import Assignment, work
from rayapp.cluster import connect
from rayapp.data.order import Order
from rayapp.errors import Stopped, UserError
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.report.progress import Progress
from rayapp.runs.changes import require_same_past
from rayapp.runs.folder import RunResult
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
        start = Start.of(checked)
        run = start.run
        if start.frozen and start.owner == run:
            require_same_past(start.frozen, checked, start.taken)
            same_data = checked.model_copy(update={"data": start.frozen.recipe.data})
            if (result := run.result()) and result.steps == Order(same_data, start.frozen.corpus).steps:
                progress.note(f"The run in {run.uri} has finished already.")
                return result
            if not start.checkpoint:
                raise UserError(f"{run.uri} cannot be extended: its last checkpoint has been deleted.")
        located = with_located_model(checked)
        inputs = Inputs(checked, start, progress)
        why_there = " (outside the job's temporary folder)" if storage.in_ray_job() else ""
        progress.note(f"Run folder: {run.uri}{why_there}")

        with connect(checked.cluster, run.path("logs"), local) as cluster:
            cluster.check_capacity()
            corpus = inputs.corpus(cluster)
            steps = Order(checked, corpus).steps
            if start.owner and start.owner != run:
                if steps <= start.taken:
                    raise UserError(
                        f"train.steps counts from step 1, so a branch needs more than {start.taken:,}."
                    )
                inherit_metrics(start.owner, run, start.taken)
            run.freeze(checked, corpus)
            assignment = Assignment(located, corpus, run, start.checkpoint, start.owner != run)
            with _stop_on_signals(progress) as stop:
                reached = cluster.fit(functools.partial(work, assignment), progress.show, stop)
        if result := run.result():
            return result
        raise Stopped(reached)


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
