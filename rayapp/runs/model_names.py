"""Finds the model that a name stands for: a run, one of its steps, a folder, or a model on the hub."""

import functools
import logging
import os
import re
from typing import Literal, NamedTuple

from rayapp import storage
from rayapp.errors import Damaged, UserError
from rayapp.recipe import Recipe
from rayapp.runs.best import best_step
from rayapp.runs.checkpoints import MARKER, Checkpoint
from rayapp.runs.exports import edited_message
from rayapp.runs.folder import RunFolder
from rayapp.runs.start import parent_of

BASES = "bases"
"""The folder in which a run keeps the models that its recipe names as RUN@STEP."""

Step = int | Literal["best"]


class RunAtStep(NamedTuple):
    run: str
    step: Step


class SavedStep(NamedTuple):
    """Where the weights of a step are: in a checkpoint, in the finished run's `model/`, or in both."""

    step: int
    checkpoint: Checkpoint | None
    is_exported: bool


def split_step(name: str) -> RunAtStep | None:
    """The parts of RUN@STEP or RUN@best. None for any other name, and if a folder or file is really so called."""
    if not (match := re.fullmatch(r"(.+)@([0-9]{1,18}|best)", name)) or storage.find(name):
        return None
    return RunAtStep(match[1], "best" if match[2] == "best" else int(match[2]))


def find_run(name: str) -> RunFolder | None:
    """The run of RUN or of RUN@STEP."""
    folder = storage.find(named.run if (named := split_step(name)) else name)
    return RunFolder.at(folder) if folder and storage.exists(storage.join(folder, "run.json")) else None


def require_run(name: str) -> RunFolder:
    if run := find_run(name):
        return run
    _refuse_misnamed_step(name)
    folder = named.run if (named := split_step(name)) else name
    if named and not storage.find(folder):
        raise UserError(f"There is no folder {name}, and no run {folder}.")
    raise UserError(f"{folder} is no run, so it has no checkpoints to choose a step from.")


def _refuse_misnamed_step(name: str) -> None:
    """Other tools take a checkpoint's folder as a model, or words such as `last` for a step."""
    if folder := storage.find(name):
        match = re.fullmatch(r"(.+)/checkpoints/step-0*([0-9]+)[^/]*", folder)
        if match and storage.exists(storage.join(folder, MARKER)) and find_run(match[1]):
            raise UserError(f"{name} is a checkpoint's folder. Name its model as {match[1]}@{match[2]}.")
    elif (match := re.fullmatch("(.+)@[^/]*/?", name)) and (run := find_run(match[1])):
        raise UserError(f"In {name}, @ must be followed by best or by digits alone. {_saved_steps(run)}")


def saved_step(run: RunFolder, step: Step | None) -> SavedStep:
    """Without a step: that of the finished run's model, or else of its newest checkpoint."""
    result, saved = run.result(), run.checkpoints()
    number = best_step(run) if step == "best" else step
    if step == "best" and number is None:
        raise UserError(f"{run.uri} has had no validation, so it has no best step. {_saved_steps(run)}")
    if result and number in (None, result.model_step):
        number = result.model_step
        if run.has_intact_model():
            return SavedStep(number, saved.at(number), True)
    if checkpoint := saved.newest() if number is None else saved.at(number):
        return SavedStep(checkpoint.step, checkpoint, False)
    if step == "best":
        if best_step(run) != number:  # The run has saved a better step meanwhile, and pruned this one.
            return saved_step(run, step)
        advice = (
            "" if run.frozen().recipe.train.keep_best else " With train.keep_best=true, a run keeps its best."
        )
        raise UserError(
            f"{run.uri} was best at step {number}, of which it has no checkpoint. {_saved_steps(run)}{advice}"
        )
    raise no_checkpoint(run, number)


def no_checkpoint(run: RunFolder, step: int | None) -> UserError:
    frozen, earlier = run.frozen(), ""
    if step and step <= frozen.branch_step and (init_from := frozen.recipe.train.init_from):
        earlier = f" Its steps up to {frozen.branch_step} are those of {parent_of(init_from, run.storage_root).uri}."
    if not (steps := ", ".join(map(str, run.checkpoints().steps()[-20:]))):
        return UserError(f"{run.uri} has no checkpoint.{earlier}")
    return UserError(f"{run.uri} has no checkpoint of step {step}, only of {steps}.{earlier}")


def _saved_steps(run: RunFolder) -> str:
    steps = ", ".join(map(str, run.checkpoints().steps()[-20:]))
    return f"Name one of the saved steps: {steps}." if steps else "No step is saved."


def models_named_in(recipe: Recipe) -> list[str]:
    """The names of the models whose weights a recipe needs."""
    model, train = recipe.model, recipe.train
    names = model.pretrained, model.initial_weights, train.teacher, *train.reward_models
    return list(dict.fromkeys(filter(None, names)))


def kept_copy(run: RunFolder, name: str) -> str:
    """Where a run keeps the model that its recipe calls `name`. A sweep keeps one for all its trials."""
    readable = re.sub(r"[^\w.-]+", "-", name.rpartition("/")[2])[-60:].lstrip(".")
    return (run.sweep or run).path(BASES, f"{readable}-{storage.digest(name)[:8]}")


def folders_needed_by(name: str) -> list[str]:
    """The folders that no output may replace: a run's own models, and those that it was trained from."""
    if not (run := find_run(name)):
        return []
    recipe = run.frozen().recipe
    origins = filter(None, (recipe.model.pretrained, recipe.model.initial_weights))
    places = (place(origin) for origin in origins for place in (storage.absolute, storage.lasting))
    return [
        run.path("model"),
        run.path("quantized"),
        *(kept_copy(run, one) for one in models_named_in(recipe)),
        *(one for place in places for one in (place, storage.join(place, "model"))),
    ]


def was_pretrained(name: str) -> bool:
    """Whether a model was pretrained, or distilled on text. It may have a chat template, but has seen no chat."""
    run = find_run(re.sub("/(model|quantized)$", "", storage.find(name) or name))
    if run is None:
        return False
    recipe, corpus = run.frozen()
    if recipe.train.teacher:  # Only examples have stored rows.
        return not any(source.rows for source in corpus.sources.values())
    return not recipe.train.spec.takes_examples


def locate_model(name: str) -> str:
    """Resolve a name to a run's exported model or a model's folder. A hub name is returned unchanged."""
    if split_step(name):
        require_run(name)
        raise UserError(
            f"{name} must be a model's folder here. Make one with `rayapp export {name} -o FOLDER`."
        )
    if run := find_run(name):
        if run.result() is None:
            newest = run.checkpoints().newest()
            other = f", or name a checkpoint, as in {name.rstrip('/')}@{newest.step}" if newest else ""
            raise UserError(
                f"The run {name} has not finished, so it has no model yet. Resume it first{other}."
            )
        if not storage.exists(run.path("model")):
            remedy = "Run `rayapp train` again to have it exported from the last checkpoint."
            raise Damaged(run.path("model"), "", remedy)
        return noting_edits(run.path("model"))
    _refuse_misnamed_step(name)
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
        warn_once(f"Warning: {edited_message(folder, name)}")
    return folder


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("rayapp").warning(message)
