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
from rayapp.compat.ludwig.outputs import write_predictions, write_statistics
from rayapp.compat.ludwig.predicting import predicted
from rayapp.compat.ludwig.voice import Voice, headline
from rayapp.errors import Stopped, UserError
from rayapp.pipeline.signals import stop_on_signals
from rayapp.runs.table_model import ModelFolder
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.metadata import require_fitting
from rayapp.tabular.evaluation.predicting import Request
from rayapp.tabular.training import training
from rayapp.tabular.training.course import Course, best_round

_MOST_AUTOMATIC_ROWS = 128


class RunStopped(Stopped):
    def __init__(self, step: int, message: str = "") -> None:
        super().__init__(step)
        self._message = message

    def __str__(self) -> str:
        return self._message


def train(options: Namespace, voice: Voice) -> None:
    with _trained(options, voice):
        pass


def experiment(options: Namespace, voice: Voice) -> None:
    with _trained(options, voice) as (course, cluster):
        if not len(rows := course.data.rows(options.eval_split)):
            voice.warn(f"The {options.eval_split} split has no rows, so nothing is evaluated.")
            return
        size = course.config.trainer.rows_per_evaluation(course.rows)
        request = Request(course.folder, size, None, course.threads, course.gpu_memory_limit)
        predictions, run = predicted(request, rows, cluster, voice), run_folder.run_of(course.folder)
        write_predictions(
            predictions.columns,
            run,
            not options.skip_save_predictions,
            not options.skip_save_unprocessed_output,
        )
        write_statistics(
            predictions.statistics(course.folder), None if options.skip_save_eval_stats else run, voice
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
def _trained(options: Namespace, voice: Voice) -> Iterator[tuple[Course, Cluster]]:
    data.sources_of(options)
    resumed = run_folder.to_resume(options, voice)
    loaded = ModelFolder.find(options.model_load_path) if options.model_load_path else None
    earlier = resumed or loaded
    saved_config = earlier and options.config is None and options.config_str is None
    config = settings.trainable_config(
        earlier.stored_config() if earlier and saved_config else settings.config_content(options)
    )
    settings.warn_of_ignored_keys(config, voice)
    if resumed:
        run_folder.require_same_model(resumed, config)
    seed = settings.seed(options, resumed)
    machines, local = settings.cluster_settings(options, config, voice), settings.is_local(options, config)
    rows = config.trainer.batch_size if config.trainer.batch_size != "auto" else _MOST_AUTOMATIC_ROWS

    with run_folder.claimed(options, resumed, voice) as folder:
        run = run_folder.run_of(folder)
        with connect_with(machines, rows, storage.join(run, "logs"), local, voice.note, runs=1) as cluster:
            prepared = data.cached_or_prepared(
                options,
                config,
                seed,
                earlier_metadata(options, config, earlier, bool(resumed)),
                cluster.map,
                voice,
            )
            course = Course(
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
            _fit(options, course, cluster, voice, 1 if local else str(machines.workers))
            yield course, cluster
        run_folder.remove_what_was_skipped(options, folder)
    voice.note(f"\nSaved to {run}")


def _fit(options: Namespace, course: Course, cluster: Cluster, voice: Voice, workers: int | str) -> None:
    trainer, run = course.config.trainer, run_folder.run_of(course.folder)
    with stop_on_signals(voice, threading.Event()) as stop:
        finished = training.train(course, cluster, functools.partial(voice.follow, trainer), stop)
    voice.end()
    if not options.skip_save_training_description:
        run_folder.write_description(options, course, workers)
    if (rounds := course.rounds()) and not options.skip_save_training_statistics:
        run_folder.write_training_statistics(course)
    if not finished:
        resumable = course.checkpoints and course.folder.has_checkpoint()
        remedy = f" To go on, add --model_resume_path {shlex.quote(run)}" * resumable
        if not rounds:
            raise RunStopped(0, f"Stopped within the first epoch.{remedy}")
        raise RunStopped(
            rounds[-1].step, f"Stopped after epoch {rounds[-1].epoch}, with the best weights saved.{remedy}"
        )
    if not rounds:
        raise UserError(f"{course.folder.uri} has a checkpoint, but has lost its training_progress.json.")
    best = best_round(rounds, trainer)
    voice.note(f"Best: epoch {best.epoch} of {len(rounds)}  {headline(best, trainer)}")
