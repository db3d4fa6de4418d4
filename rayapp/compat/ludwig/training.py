"""`train` and `experiment`."""

import functools
import shlex
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from rayapp import storage
from rayapp.cluster import Cluster, connect_with
from rayapp.compat.ludwig import data, run_folder, settings
from rayapp.compat.ludwig.console import Console, headline
from rayapp.compat.ludwig.outputs import write_predictions, write_statistics
from rayapp.compat.ludwig.predicting import predicted
from rayapp.errors import Stopped, UserError
from rayapp.pipeline.signals import stop_on_signals
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.metadata import require_fitting
from rayapp.tabular.evaluation.predicting import Request
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.training import training
from rayapp.tabular.training.job import TableJob, best_epoch

_MOST_AUTOMATIC_ROWS = 128


class RunStopped(Stopped):
    def __init__(self, step: int, message: str = "") -> None:
        super().__init__(step)
        self._message = message

    def __str__(self) -> str:
        return self._message


def train(options: Namespace, console: Console) -> None:
    with _trained(options, console):
        pass


def experiment(options: Namespace, console: Console) -> None:
    with _trained(options, console) as (job, cluster):
        if not len(rows := job.data.rows(options.eval_split)):
            console.warn(f"The {options.eval_split} split has no rows, so nothing is evaluated.")
            return
        size = job.config.trainer.rows_per_evaluation(job.rows)
        request = Request(job.folder, size, None, job.threads, job.gpu_memory_limit)
        predictions, run = predicted(request, rows, cluster, console), run_folder.run_of(job.folder)
        write_predictions(
            predictions.columns,
            run,
            not options.skip_save_predictions,
            not options.skip_save_unprocessed_output,
        )
        write_statistics(
            predictions.statistics(job.folder), None if options.skip_save_eval_stats else run, console
        )


def earlier_metadata(
    options: Namespace, config: Config, weights: ModelFolder | None, resuming: bool = False
) -> Metadata | None:
    """Saved weights mean something only with their own vocabularies, and a begun run reads cells as it did."""
    if not weights or (config.model_type == "llm" and not resuming):
        return data.given_metadata(options, config)
    require_fitting(config, metadata := weights.metadata(), weights.uri)
    return metadata


@contextmanager
def _trained(options: Namespace, console: Console) -> Iterator[tuple[TableJob, Cluster]]:
    data.sources_of(options)
    resumed = run_folder.to_resume(options, console)
    loaded = ModelFolder.find(options.model_load_path) if options.model_load_path else None
    earlier = resumed or loaded
    saved_config = earlier and options.config is None and options.config_str is None
    config = settings.trainable_config(
        earlier.stored_config() if earlier and saved_config else settings.config_content(options)
    )
    settings.warn_of_ignored_keys(config, console)
    if resumed:
        run_folder.require_same_model(resumed, config)
    seed = settings.seed(options, resumed)
    machines, local = settings.cluster_settings(options, config, console), settings.is_local(options, config)
    rows = config.trainer.batch_size if config.trainer.batch_size != "auto" else _MOST_AUTOMATIC_ROWS

    with run_folder.claimed(options, resumed, console) as folder:
        run = run_folder.run_of(folder)
        with connect_with(machines, rows, storage.join(run, "logs"), local, console.note, runs=1) as cluster:
            prepared = data.cached_or_prepared(
                options,
                config,
                seed,
                earlier_metadata(options, config, earlier, bool(resumed)),
                cluster.map,
                console,
            )
            job = TableJob(
                config,
                prepared,
                seed,
                folder,
                first_weights=loaded,
                checkpoints=not options.skip_save_progress,
                logs=not options.skip_save_log,
                threads=settings.threads(options),
                gpu_memory_limit=options.gpu_memory_limit,
            )
            _fit(options, job, cluster, console, 1 if local else str(machines.workers))
            yield job, cluster
        run_folder.remove_what_was_skipped(options, folder)
    console.note(f"\nSaved to {run}")


def _fit(options: Namespace, job: TableJob, cluster: Cluster, console: Console, workers: int | str) -> None:
    trainer, run = job.config.trainer, run_folder.run_of(job.folder)
    with stop_on_signals(console, threading.Event()) as stop:
        finished = training.train(job, cluster, functools.partial(console.follow, trainer), stop)
    console.end()
    if not options.skip_save_training_description:
        run_folder.write_description(options, job, workers)
    if (rounds := job.rounds()) and not options.skip_save_training_statistics:
        run_folder.write_training_statistics(job)
    if not finished:
        resumable = job.checkpoints and job.folder.has_checkpoint()
        remedy = f" To go on, add --model_resume_path {shlex.quote(run)}" * resumable
        if not rounds:
            raise RunStopped(0, f"Stopped within the first epoch.{remedy}")
        raise RunStopped(
            rounds[-1].step, f"Stopped after epoch {rounds[-1].epoch}, with the best weights saved.{remedy}"
        )
    if not rounds:
        raise UserError(f"{job.folder.uri} has a checkpoint, but has lost its training_progress.json.")
    best = best_epoch(rounds, trainer)
    console.note(f"Best: epoch {best.epoch} of {len(rounds)}  {headline(best, trainer)}")
