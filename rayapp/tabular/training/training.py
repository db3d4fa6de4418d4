"""Training a declarative model of either type, as a run of its own or as a trial."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from rayapp.cluster import Fitter, Worker
from rayapp.errors import Diverged, OutOfMemory, UserError
from rayapp.imports import quick_imports
from rayapp.tabular.config.schema import LlmConfig
from rayapp.tabular.training.job import TableJob


def train(job: TableJob, fitter: Fitter, on_event: Callable[[Any], None], stop: threading.Event) -> bool:
    """Whether it got to the end. Either way the folder has the rounds so far, and the weights of the best."""
    batches, folder = job.begin(), job.folder
    if not folder.is_described():
        folder.describe(job.sized(), job.data.metadata, job.seed)
    try:
        if isinstance(job.config, LlmConfig):
            from rayapp.tabular.training.fine_tuning import fine_tune

            finished = fine_tune(job, batches, fitter, on_event, stop)
        else:
            inputs = [job.first_weights.uri] if job.first_weights else []
            finished = bool(fitter.fit(functools.partial(_work, job, batches), on_event, stop, inputs))
    except Diverged as error:  # Its advice, and the next one's, is for a recipe.
        remedy = "Lower trainer.learning_rate, or normalize the features"
        raise Diverged(f"{str(error).partition(': ')[0]}: training diverged. {remedy}.") from None
    except OutOfMemory:
        raise UserError(
            "A worker ran out of memory. Lower trainer.batch_size, or the sizes of the layers."
        ) from None
    # Only now, so that a resume that is refused leaves the description of the weights that are there.
    folder.describe(job.sized(), job.data.metadata, job.seed)
    return finished


def _work(job: TableJob, batches: str, worker: Worker) -> bool | None:
    with quick_imports():
        from rayapp.tabular.training.attempt import attempt
    return attempt(job, batches, worker)
