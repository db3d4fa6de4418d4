"""`train`, `experiment` and `preprocess`."""

import functools
import os
import shlex
import threading
from argparse import Namespace

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.compat.ludwig import run_folder, settings
from rayapp.compat.ludwig.outputs import write_predictions, write_statistics
from rayapp.compat.ludwig.predicting import predict_with_progress
from rayapp.errors import Stopped, UserError
from rayapp.pipeline.signals import stop_on_signals
from rayapp.tabular.console import Console, epoch_summary
from rayapp.tabular.data.cache import Cache
from rayapp.tabular.training.fitting import fit
from rayapp.tabular.training.history import EpochHistory
from rayapp.tabular.training.inputs import load_data, trainable_config
from rayapp.tabular.training.job import TableJob

_LARGEST_AUTOMATIC_BATCH = 128
_TRAINING_SECTIONS = ("combiner", "trainer", "hyperopt", "adapter", "quantization", "generation")


class RunStopped(Stopped):
    def __init__(self, step: int, message: str = "") -> None:
        super().__init__(step)
        self._message = message

    def __str__(self) -> str:
        return self._message


def preprocess(options: Namespace, console: Console) -> None:
    content = settings.with_exported_steps(settings.config_content(options), options, console)
    config = trainable_config({key: content[key] for key in content if key not in _TRAINING_SECTIONS})
    inputs = config, settings.sources(options), settings.seed(options), settings.metadata(options, config)
    cache = Cache(*inputs)
    with (
        storage.scratch_folder(os.path.dirname(storage.absolute(cache.metadata_uri))) as logs,
        connect(logs, settings.is_local(options, config), console.note) as cluster,
    ):
        data = load_data(*inputs, cluster.map, console, use_cache=False)
    cache.write(data)
    console.note(f"Wrote {cache.metadata_uri}, and the splits beside it.")


def train(options: Namespace, console: Console) -> None:
    """Run `train`, or `experiment`, which also evaluates the model."""
    settings.sources(options)  # Wrong flags are refused before a folder is made.
    resumed, loaded = run_folder.to_resume(options, console), settings.loaded_model(options)
    content = settings.config_content(options, resumed or loaded)
    config = trainable_config(settings.with_exported_steps(content, options, console))
    console.warn_of_ignored_keys(config)
    if resumed:
        config = resumed.config_to_resume(config, console.warn)
    machines, local = settings.cluster_settings(options, config, console), settings.is_local(options, config)
    rows = config.trainer.batch_size if config.trainer.batch_size != "auto" else _LARGEST_AUTOMATIC_BATCH

    with run_folder.claimed(options, resumed, console) as folder:
        run = run_folder.run_of(folder)
        with connect(
            storage.join(run, "logs"), local, console.note, machines, runs=1, batch_size=rows
        ) as cluster:
            job = settings.table_job(options, config, folder, loaded, resumed, cluster, console)
            _fit(options, job, cluster, console, 1 if local else str(machines.workers))
            if options.verb == "experiment":
                _evaluate(options, job, cluster, console)
        run_folder.remove_skipped_files(options, folder)
    console.note(f"\nSaved to {run}")


def _fit(options: Namespace, job: TableJob, cluster: Cluster, console: Console, workers: int | str) -> None:
    trainer, run = job.config.trainer, run_folder.run_of(job.folder)
    with stop_on_signals(console, threading.Event()) as stop:
        finished = fit(job, cluster, functools.partial(console.show_training, trainer), stop)
    console.end()
    history = EpochHistory(job)
    epochs = len(history.epochs)
    if not options.skip_save_training_description:
        run_folder.write_description(options, job, workers)
    if epochs and not options.skip_save_training_statistics:
        storage.write_json(storage.join(run, "training_statistics.json"), history.curves(), indent=2)
    if not finished:
        when = f"after epoch {epochs}, with the best weights saved" if epochs else "within the first epoch"
        resumable = job.saves_checkpoints and job.folder.has_checkpoint()
        remedy = f" To go on, add --model_resume_path {shlex.quote(run)}" * resumable
        raise RunStopped(history.last_step, f"Stopped {when}.{remedy}")
    if not epochs:
        raise UserError(f"{job.folder.uri} has a checkpoint, but has lost its training_progress.json.")
    console.note(f"Best: epoch {history.best.epoch} of {epochs}  {epoch_summary(history.best, trainer)}")


def _evaluate(options: Namespace, job: TableJob, cluster: Cluster, console: Console) -> None:
    if not len(rows := job.data.rows(options.eval_split)):
        console.warn(f"The {options.eval_split} split has no rows, so nothing is evaluated.")
        return
    run = run_folder.run_of(job.folder)
    predictions = predict_with_progress(job.prediction_request(), rows, cluster, console)
    write_predictions(options, predictions.columns, run)
    write_statistics(options, predictions.statistics(job.folder), run, console)
