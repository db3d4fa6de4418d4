"""On the driver: train a table model or an llm, as a run of its own or as a trial."""

import functools
import threading

from rayapp.cluster import Fitter, Worker
from rayapp.errors import Diverged, OutOfMemory, UserError
from rayapp.imports import quick_imports
from rayapp.runs.events import EventHandler
from rayapp.tabular.config.schema import LlmConfig
from rayapp.tabular.training.job import TableJob


def fit(job: TableJob, fitter: Fitter, on_event: EventHandler, stop: threading.Event) -> bool:
    """Return whether training ended. Either way the folder has the epochs so far, and the best weights."""
    if (progress := job.folder.progress()) and progress["batches"] != job.batches_digest:
        raise UserError(
            f"{job.folder.uri} was trained on other batches: the data, the random seed or the batch size "
            "has changed. Restore it, or start a new run from these weights with --model_load_path."
        )
    if not job.folder.has_config():
        job.write_config()
    try:
        if isinstance(job.config, LlmConfig):
            from rayapp.tabular.training.fine_tuning import fine_tune

            finished = fine_tune(job, fitter, on_event, stop)
        else:
            inputs = [job.initial_weights.uri] if job.initial_weights else []
            finished = bool(fitter.fit(functools.partial(_work, job), on_event, stop, inputs))
    except Diverged as error:  # The advice in these two errors names a recipe's keys.
        raise Diverged(error.finding, "Lower trainer.learning_rate, or normalize the features.") from None
    except OutOfMemory:
        remedy = "Lower trainer.batch_size, or the sizes of the layers"
        raise UserError(f"A worker ran out of memory. {remedy}.") from None
    # Written last, so that a refused resume keeps the config that belongs to the stored weights.
    job.write_config()
    return finished


def _work(job: TableJob, worker: Worker) -> bool | None:
    with quick_imports():
        from rayapp.tabular.training.attempt import attempt
    return attempt(job, worker)
