"""Training on a cluster, with the two setbacks that call for another assignment rather than another try."""

import functools
import gc
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.api.worker import Assignment, work
from rayapp.cluster import Cluster
from rayapp.errors import OutOfMemory, UserError
from rayapp.runs.checkpoints import DamagedCheckpoint
from rayapp.runs.folder import RunResult
from rayapp.training.events import Started


def fit(
    cluster: Cluster, assignment: Assignment, on_event: Callable[[Any], None], stop: threading.Event
) -> RunResult | None:
    """None if it was stopped."""
    rows = 0

    def watch(event: Any) -> None:
        nonlocal rows
        if isinstance(event, Started):
            rows = event.micro_rows
        on_event(event)

    while True:
        try:
            return cluster.fit(functools.partial(work, assignment), watch, stop, _inputs(assignment))
        except OutOfMemory as error:
            rows = rows if error.rows is None else error.rows
            if rows < 2 or assignment.recipe.train.micro_batch_size != "auto":
                raise OutOfMemory(rows) from None
            on_event(f"Out of memory with {rows} rows a pass. Going on from the last checkpoint with fewer.")
            assignment = replace(assignment, most_rows=rows // 2)
        except DamagedCheckpoint as error:
            _fall_back(assignment, error, on_event)
        gc.collect()  # With `--local`, the failed attempt's tensors are in this process.


def _inputs(assignment: Assignment) -> list[str]:
    model, branch_point = assignment.recipe.model.pretrained, assignment.branch_point
    # Its folder, since the checkpoint itself may be pruned later.
    parent = branch_point and branch_point.uri.rpartition("/")[0]
    return [uri for uri in (model, parent) if uri and storage.exists(uri)]


def _fall_back(assignment: Assignment, error: DamagedCheckpoint, note: Callable[[str], None]) -> None:
    file = storage.join(error.uri, error.file)
    if assignment.branch_point and error.uri == assignment.branch_point.uri:
        raise UserError(f"train.init_from: {file} is damaged. Branch from another step.")
    earlier = assignment.run.checkpoints().set_aside(error.uri)
    if not earlier:
        raise error
    note(f"{file} is damaged. Going on from the checkpoint of step {earlier.step:,}.")
