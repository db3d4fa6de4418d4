"""Reads checkpoints while their run may be pruning them: to write their model, or to branch from one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from rayapp import storage
from rayapp.errors import Damaged, UserError
from rayapp.imports import quick_imports
from rayapp.pipeline.scratch import scratch_scope
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import MARKER, Checkpoint, DamagedCheckpoint
from rayapp.runs.folder import RunFolder
from rayapp.runs.start import Start

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_TRIES = 4


class Pruned(UserError):
    """A checkpoint was deleted while it was being read."""


def again_if_pruned(choose_and_read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The newest or the best checkpoint is then another. For a given step, the next try names those that are left."""

    @functools.wraps(choose_and_read)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for _ in range(_TRIES - 1):
            with suppress(Pruned):
                return choose_and_read(*arguments, **options)
        return choose_and_read(*arguments, **options)

    return run


@contextmanager
def held(run: RunFolder, checkpoints: list[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """Yields the checkpoints to read. On a disk they are hard links, which outlast pruning and take no room."""
    with scratch_scope() as scratch:
        folder = scratch.folder_for(run) if checkpoints and storage.is_local(run.uri) else ""
        linked = {_cloned(one, folder) if folder else one: one for one in checkpoints}
        try:
            yield list(linked)
        except (DamagedCheckpoint, FileNotFoundError) as error:
            for one in checkpoints:
                if not storage.exists(storage.join(one.uri, MARKER)):
                    raise Pruned(
                        f"{one.uri} was deleted while it was being read. Raise the run's train.keep_checkpoints."
                    ) from None
            for link, one in linked.items():
                if isinstance(error, DamagedCheckpoint) and error.uri == link.uri:
                    file, remedy = storage.join(one.uri, error.file), "Restore it, or name another step."
                    raise Damaged(file, "it fails its checksum" * storage.exists(file), remedy) from None
            raise


def _cloned(checkpoint: Checkpoint, folder: str) -> Checkpoint:
    target = storage.join(folder, checkpoint.uri.rpartition("/")[2])
    try:
        storage.clone_folder(checkpoint.uri, target)
    except OSError:  # Not every file system has links.
        return checkpoint
    return checkpoint._replace(uri=target)


@contextmanager
def holding_parents_checkpoint(start: Start) -> Iterator[Start]:
    """A parent that is still training may prune the checkpoint while its branch tokenizes or waits for nodes."""
    folder = start.run.path("parent_checkpoint")
    storage.remove_folder(folder)  # A killed job leaves it.
    if not (start.branches and start.checkpoint):
        yield start
        return
    try:
        copy = _cloned(start.checkpoint, folder)
        if not storage.exists(storage.join(start.checkpoint.uri, MARKER)):
            raise Pruned(
                f"train.init_from: {start.checkpoint.uri} has just been deleted. Branch from a later step."
            )
        yield replace(start, checkpoint=copy)
    finally:
        with suppress(OSError):
            storage.remove_folder(folder)


def write_checkpoints(
    run: RunFolder, recipe: Recipe, checkpoints: list[Checkpoint], dtype: str, folder: Path
) -> Any:
    """Writes the checkpoint's model, or the average of several, and returns its sample logits.

    `recipe` is the run's, with its base located and with the caller's `trust_remote_code`.
    """
    with quick_imports():
        from rayapp.models.export import export_trained
        from rayapp.models.logits import sample_logits
        from rayapp.training.parallel import whole_weights
        from rayapp.training.restoring import averaged_model, model_at
    settings, tokenizer = recipe.model, run.frozen().corpus.tokenizer
    tokenizer = replace(tokenizer, trust_remote_code=settings.trust_remote_code)
    if len(checkpoints) == 1:
        model = model_at(checkpoints[0], recipe, tokenizer)
    else:
        model = averaged_model(checkpoints, recipe, tokenizer)
        settings = settings.model_copy(update={"lora": None})  # It is merged already.
    expected = sample_logits(model)
    export_trained(
        model, whole_weights(model), settings, tokenizer, run.tokens_folder, str(folder), dtype=dtype
    )
    return expected
