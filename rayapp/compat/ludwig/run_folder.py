"""The folder of one run, and the files that Ludwig's users look for in it."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version

from rayapp import storage
from rayapp.compat.ludwig import settings
from rayapp.errors import UserError
from rayapp.runs.lease import Lease
from rayapp.tabular.console import Console
from rayapp.tabular.data.sheet import locate
from rayapp.tabular.model_folder import START_FROM_WEIGHTS, ModelFolder
from rayapp.tabular.training.job import TableJob


def to_resume(options: Namespace, console: Console) -> ModelFolder | None:
    if not (path := options.model_resume_path):
        return None
    if not (storage.exists(path) or storage.exists(storage.lasting(path))):
        console.warn(f"There is no run {path} to resume, so a new one begins.")
        return None
    folder = ModelFolder.find(path)
    if not folder.uri.endswith("/model"):
        raise UserError(f"{path} is a model outside its run's folder. {START_FROM_WEIGHTS}")
    if folder.has_weights() and not (folder.progress() and folder.has_checkpoint()):
        raise UserError(f"{path} has no progress to resume from. {START_FROM_WEIGHTS}")
    if options.skip_save_model or options.skip_save_progress:
        flags = "--skip_save_model and --skip_save_progress"
        raise UserError(f"{flags} would remove what {path} has saved. {START_FROM_WEIGHTS}")
    return folder


@contextmanager
def claimed(options: Namespace, resumed: ModelFolder | None, console: Console) -> Iterator[ModelFolder]:
    """Hold the lease of a run's model folder. A new run that fails before it trains is removed."""
    folder = resumed or ModelFolder(storage.join(_create_next_free(options), "model"))
    try:
        with Lease(folder, console.note):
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
    sources = settings.sources(options)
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


def remove_skipped_files(options: Namespace, folder: ModelFolder) -> None:
    """Apply the --skip_save flags at the end, since training and evaluating need these files."""
    if options.skip_save_model:
        folder.remove_model()
    if options.skip_save_progress:
        folder.remove_progress()


def _create_next_free(options: Namespace) -> str:
    """Create the run's folder. If its name is taken, a number is added."""
    name = "_".join(filter(None, [options.experiment_name, options.model_name]))
    base = storage.join(storage.lasting(options.output_directory), name)
    numbered = (f"{base}_{number}" for number in itertools.count())
    return next(filter(_try_to_create, itertools.chain([base], numbered)))


def _try_to_create(uri: str) -> bool:
    if not storage.is_local(uri):
        return not storage.exists(uri)
    try:
        os.makedirs(uri)
    except FileExistsError:
        if not os.path.lexists(uri):  # It is a parent that is a file.
            raise
        return False
    return True
