"""The folder of one run, and the files that Ludwig's users look for in it."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version

from rayapp import storage
from rayapp.compat.ludwig.console import Console
from rayapp.compat.ludwig.data import sources_of
from rayapp.errors import UserError
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.tabular.config.parts import differences
from rayapp.tabular.config.schema import Config, read_config
from rayapp.tabular.data.sheet import locate
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.training.job import TableJob, training_statistics

_FROM_WEIGHTS = "Start a new run from its weights with --model_load_path."
# Another batch size is noticed with the data, which `auto` depends on.
_FREE_ON_RESUMING = (
    *("backend", "hyperopt", "generation"),
    *(f"trainer.{key}" for key in ("epochs", "train_steps", "early_stop", "batch_size", "eval_batch_size")),
)


def to_resume(options: Namespace, console: Console) -> ModelFolder | None:
    if not (path := options.model_resume_path):
        return None
    if not (storage.exists(path) or storage.exists(storage.lasting(path))):
        console.warn(f"There is no run {path} to resume, so a new one begins.")
        return None
    folder = ModelFolder.find(path)
    if not folder.uri.endswith("/model"):
        raise UserError(f"{path} is a model outside its run's folder. {_FROM_WEIGHTS}")
    if folder.has_weights() and not (folder.progress() and folder.has_checkpoint()):
        raise UserError(f"{path} has no progress to resume from. {_FROM_WEIGHTS}")
    if options.skip_save_model or options.skip_save_progress:
        raise UserError(
            f"--skip_save_model and --skip_save_progress would remove what {path} has saved. {_FROM_WEIGHTS}"
        )
    return folder


def require_same_model(resumed: ModelFolder, config: Config) -> None:
    changes = differences(read_config(resumed.stored_config()), config)
    for key, before, after in changes if resumed.progress() else ():
        if not key.startswith(_FREE_ON_RESUMING):
            raise UserError(
                f"A resumed run cannot change {key} from {before!r:.80} to {after!r:.80}. {_FROM_WEIGHTS}"
            )


@contextmanager
def claimed(options: Namespace, resumed: ModelFolder | None, console: Console) -> Iterator[ModelFolder]:
    """A new run that fails before it trains leaves no folder to take its name."""
    folder = resumed or ModelFolder(storage.join(_first_free(options), "model"))
    try:
        with Lease(RunFolder(folder.uri), console.note):
            yield folder
    except BaseException:
        if not (resumed or folder.progress()):
            storage.remove_folder(run_of(folder))
        raise
    with suppress(OSError):
        os.rmdir(folder.uri)


def run_of(folder: ModelFolder) -> str:
    return folder.uri.rpartition("/")[0]


def write_description(options: Namespace, job: TableJob, workers: int | str) -> None:
    sources = sources_of(options)
    description = {
        "command": options.command,
        "random_seed": job.seed,
        **sources.paths,
        **({"training_set_metadata": options.training_set_metadata} if options.training_set_metadata else {}),
        "data_format": locate(next(iter(sources.paths.values())), sources.format)[0].format,
        "config": job.config.plain(),
        "rayapp_version": version("rayapp"),
        "torch_version": version("torch"),
        "compute": {"num_nodes": 1} if workers == 1 else {"num_workers": workers},
    }
    storage.write_json(storage.join(run_of(job.folder), "description.json"), description, indent=2)


def write_training_statistics(job: TableJob) -> None:
    uri = storage.join(run_of(job.folder), "training_statistics.json")
    storage.write_json(uri, training_statistics(job.rounds()), indent=2)


def remove_what_was_skipped(options: Namespace, folder: ModelFolder) -> None:
    """Training and evaluating need these files meanwhile."""
    if options.skip_save_model:
        folder.remove_model()
    if options.skip_save_progress:
        folder.remove_progress()


def _first_free(options: Namespace) -> str:
    name = "_".join(filter(None, [options.experiment_name, options.model_name]))
    base = storage.join(storage.lasting(options.output_directory), name)
    return next(filter(_take, itertools.chain([base], (f"{base}_{number}" for number in itertools.count()))))


def _take(uri: str) -> bool:
    if not storage.is_local(uri):
        return not storage.exists(uri)
    try:
        os.makedirs(uri)
    except FileExistsError:
        if not os.path.lexists(uri):  # It is a parent that is a file.
            raise
        return False
    return True
