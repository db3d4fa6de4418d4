"""Finds the model that a name stands for: a run, a folder, or a model on the hub."""

import functools
import logging
import os
import re

from rayapp import storage
from rayapp.errors import Damaged, UserError
from rayapp.runs.exports import edited_message
from rayapp.runs.folder import RunFolder


def find_run(name: str) -> RunFolder | None:
    folder = storage.find(name)
    return RunFolder.at(folder) if folder and storage.exists(storage.join(folder, "run.json")) else None


def folders_needed_by(name: str) -> list[str]:
    """The folders that no output may replace: a run's int8 model, and the models that it was trained from."""
    if not (run := find_run(name)):
        return []
    model = run.frozen().recipe.model
    origins = filter(None, (model.pretrained, model.initial_weights))
    places = (place(origin) for origin in origins for place in (storage.absolute, storage.lasting))
    return [
        run.path("quantized"),
        *(one for place in places for one in (place, storage.join(place, "model"))),
    ]


def was_pretrained(location: str) -> bool:
    """Whether a model comes from a pretraining run. It may have a chat template, but has seen no conversation."""
    run = RunFolder(re.sub("/(model|quantized)$", "", location))
    return storage.exists(run.path("run.json")) and not run.frozen().recipe.train.spec.takes_examples


def locate_model(name: str) -> str:
    """Resolve a name to a run's exported model or a model's folder. A hub name is returned unchanged."""
    if run := find_run(name):
        if run.result() is None:
            raise UserError(
                f"The run {name} has not finished, so it has no model yet. Resume it first, or export a checkpoint."
            )
        if not storage.exists(run.path("model")):
            remedy = "Run `rayapp train` again to have it exported from the last checkpoint."
            raise Damaged(run.path("model"), "", remedy)
        return noting_edits(run.path("model"))
    if folder := storage.find(name):
        return noting_edits(folder)
    looks_like_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.isdir(
        os.path.dirname(name)
    )
    if not looks_like_hub_name:
        raise UserError(f"There is no folder {name}.")
    return name


def noting_edits(folder: str) -> str:
    """Checks all of a model's files but its weights, and returns the folder."""
    for name in storage.check_folder(folder, weights=False):
        _warn_once(f"Warning: {edited_message(folder, name)}")
    return folder


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("rayapp").warning(message)
