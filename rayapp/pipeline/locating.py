"""Turns the name of a model or a tokenizer into a location that transformers can load.

RUN@STEP names a checkpoint, which must be exported first. A command keeps the export until it ends. A run
keeps it in its own folder, since it needs the same weights whenever it resumes.
"""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG
from rayapp.data.tokenize.tokenizer import TEMPLATE_FILE, require_intact
from rayapp.errors import Damaged, UserError
from rayapp.pipeline.checkpoint_models import again_if_pruned, held, write_checkpoints
from rayapp.pipeline.scratch import current_scratch
from rayapp.recipe import Recipe
from rayapp.recipe.model import NULL_TOKENIZER
from rayapp.runs.exports import check_export
from rayapp.runs.folder import RunFolder
from rayapp.runs.model_names import (
    Step,
    find_run,
    kept_copy,
    locate_model,
    models_named_in,
    noting_edits,
    require_run,
    saved_step,
    split_step,
    warn_once,
)
from rayapp.runs.start import Start
from rayapp.sweeps.folder import SweepFolder

Note = Callable[[str], None]


def resolve_model(name: str, trust_remote_code: bool, note: Note = lambda _: None) -> str:
    """Like `locate_model`, and for RUN@STEP a folder that lasts until the command ends."""
    if not (named := split_step(name)):
        return locate_model(name)
    if name not in (scratch := current_scratch()).models:
        run = require_run(name)
        new_folder = functools.partial(scratch.folder_for, run)
        step, scratch.models[name] = _model_of_step(run, named.step, trust_remote_code, new_folder)
        if named.step == "best":
            note(f"{name} is step {step:,}.")
    return scratch.models[name]


def resolve_tokenizer(name: str) -> str:
    """A run has one tokenizer and chat template, so for RUN@STEP this reads no checkpoint."""
    if not split_step(name):
        return locate_model(name)
    run = require_run(name)
    tokenizer, folder = run.frozen().corpus.tokenizer, Path(current_scratch().folder_for(run))
    require_intact(tokenizer, run.tokens_folder)
    storage.download_folder(storage.join(run.tokens_folder, tokenizer.folder), folder)
    (folder / storage.MANIFEST).unlink(missing_ok=True)
    if tokenizer.chat:
        (folder / TEMPLATE_FILE).write_text(tokenizer.chat.template, "utf-8")
    return str(folder)


def with_located_model(recipe: Recipe, run: RunFolder | None = None) -> Recipe:
    """Make the models' paths absolute, for processes that do not share this one's working folder.

    `run` is the recipe's folder, if that may not be the one that it names, as with a trial or a moved run.
    """
    content = recipe.model_dump(exclude_unset=True)
    recipe = _named_after(run, recipe) if run else recipe
    if recipe.model.pretrained:
        content["model"]["pretrained"] = _locate(recipe.model.pretrained, recipe)
    if recipe.model.initial_weights:
        content["model"]["initial_weights"] = _locate(recipe.model.initial_weights, recipe)
    if recipe.train.teacher:
        content["train"]["distill"]["teacher"] = _locate(recipe.train.teacher, recipe)
    for name, reward in recipe.train.grpo.rewards.items():
        if reward.model:
            content["train"]["grpo"]["rewards"][name]["model"] = _locate(reward.model, recipe)
    return Recipe.model_validate(content)


def with_located_tokenizer(recipe: Recipe) -> Recipe:
    name = recipe.tokenizer
    if isinstance(name, str) and not name.startswith(NULL_TOKENIZER):
        name = tokenizer_in(recipe, name)
    return with_located_model(recipe).model_copy(update={"tokenizer": name})


def tokenizer_in(recipe: Recipe, name: str) -> str:
    """The location of a tokenizer or chat template that the recipe names."""
    if name in models_named_in(recipe):
        return _locate(name, recipe)
    return resolve_tokenizer(completed_name(name, recipe))


def recipe_for_export(run: RunFolder, trust_remote_code: bool) -> Recipe:
    """A run's recipe with its base located. Only the caller can trust remote code, and never the stored recipe."""
    recipe = _named_after(run, run.frozen().recipe)
    model = recipe.model.model_copy(update={"trust_remote_code": trust_remote_code})
    recipe = recipe.model_copy(update={"model": model})
    base = model.pretrained and _locate(model.pretrained, recipe)
    return recipe.model_copy(update={"model": model.model_copy(update={"pretrained": base})})


def keep_models(recipes: Iterable[Recipe], note: Note) -> None:
    """Copies the models that are named as RUN@STEP into the folder of the run or sweep. Call it under the lease."""
    for name, recipe in {name: one for one in recipes for name in models_named_in(one)}.items():
        if not split_step(name):
            continue
        own = kept_copy(RunFolder.of(recipe), name)
        if not (earlier := _earlier_copy(name, recipe)):
            _keep(name, recipe, own, note)
        elif earlier != own:
            with storage.model_folder(own, overwrite=True) as folder:
                _copy_model(earlier, folder)


def exported_step(name: str, parent: str, note: Note) -> str:
    """A lasting model of RUN@STEP in `parent`. It is named after the weights, so commands on the same ones share it."""
    named, run = split_step(name), require_run(name)
    assert named
    saved = saved_step(run, named.step)
    origin = saved.checkpoint.uri if saved.checkpoint else storage.read_json(run.path("summary.json"))
    copy = storage.join(parent, f"{run.name}-{saved.step}-{storage.digest(origin)[:8]}")
    if not _holds_model(copy):
        _write_step(run, saved.step, False, copy)
    note(f"{name} is step {saved.step:,}, which is kept in {copy}.")
    return copy


def found_above(path: str, run: RunFolder) -> list[str]:
    """Where a relative path exists in the folders above the run's storage, of which one was its working folder."""
    if not (storage.is_local(run.uri) and storage.is_local(path)) or path.startswith(("/", "~", "file:")):
        return []
    places = (os.path.normpath(folder / path) for folder in Path(run.storage_root).parents)
    return list(filter(os.path.exists, places))


def _named_after(run: RunFolder, recipe: Recipe) -> Recipe:
    home = run.sweep or run
    return recipe.model_copy(update={"name": home.name, "storage": home.storage_root})


def _keep(name: str, recipe: Recipe, copy: str, note: Note) -> None:
    named = split_step(name)
    assert named
    try:
        run = require_run(completed_name(name, recipe))
        step = _write_step(run, named.step, recipe.model.trust_remote_code, copy)
    except UserError as error:
        if not _holds_model(copy):
            raise
        note(f"{error} Using the copy of {name} from this run's earlier start, in {copy}.")
    else:
        note(f"Step {step:,} of {run.uri} is copied to {copy}, where it stays for this run.")


def _write_step(run: RunFolder, step: Step, trust_remote_code: bool, target: str) -> int:
    with storage.model_folder(target, overwrite=True) as folder:
        number, location = _model_of_step(run, step, trust_remote_code, lambda: str(folder))
        if location != str(folder):
            _copy_model(location, folder)
        (folder / "README.md").write_text(
            f"The weights of the run {run.name} after step {number}.\n", "utf-8"
        )
    return number


@again_if_pruned
def _model_of_step(
    run: RunFolder, step: Step, trust_remote_code: bool, new_folder: Callable[[], str]
) -> tuple[int, str]:
    """The step's number, and its model: the run's own, or one that is written into a new folder."""
    saved = saved_step(run, step)
    if saved.is_exported or not saved.checkpoint:
        return saved.step, noting_edits(run.path("model"))
    folder = new_folder()
    with held(run, [saved.checkpoint]) as checkpoints:
        write_checkpoints(
            run, recipe_for_export(run, trust_remote_code), checkpoints, "float32", Path(folder)
        )
    return saved.step, folder


def _copy_model(location: str, folder: Path) -> None:
    check_export(location)  # The copy gets checksums of its own, which would hide any damage.
    storage.download_folder(location, folder)


def _locate(name: str, recipe: Recipe) -> str:
    if split_step(name):
        own = kept_copy(RunFolder.of(recipe), name)
        if copy := own if _holds_model(own) else _earlier_copy(name, recipe):
            return noting_edits(copy)
    return resolve_model(completed_name(name, recipe), recipe.model.trust_remote_code)


class _Earlier(NamedTuple):
    """The run or sweep that a recipe goes on from, with the recipe that is stored there."""

    run: RunFolder
    recipe: Recipe


def _earlier(recipe: Recipe) -> _Earlier | None:
    sweep = SweepFolder(RunFolder.of(recipe))
    if sweep.trial_names():
        return _Earlier(sweep.folder, sweep.frozen().recipe)
    with suppress(UserError):  # Whoever starts the run reports that.
        start = Start.of(recipe)
        if start.owner and start.frozen:
            return _Earlier(start.owner, start.frozen.recipe)
    return None


def _earlier_copy(name: str, recipe: Recipe) -> str | None:
    """The copy of RUN@STEP with which the steps so far were taken."""
    if not (earlier := _earlier(recipe)):
        return None
    if _holds_model(copy := kept_copy(earlier.run, name)):
        return copy
    if name.endswith("@best") and name in models_named_in(earlier.recipe):
        command = f"rayapp export {name.removesuffix('best')}STEP --dtype float32 --overwrite -o {copy}"
        remedy = (
            f"The best step may be another by now. Restore it, or with the step that was best then: {command}"
        )
        raise Damaged(storage.join(copy, "config.json"), "", remedy)
    return None


def completed_name(name: str, recipe: Recipe) -> str:
    """Completes the bare name of a run before @, and a path that a begun run took from another working folder."""
    run, named = RunFolder.of(recipe), split_step(name)
    path = named.run if named else name
    ending, here = name.removeprefix(path), storage.find(path) if storage.is_local(path) else None
    if named and "/" not in path and not find_run(name) and find_run(storage.join(run.storage_root, path)):
        return storage.join(run.storage_root, name)
    above = next(filter(_holds_model, found_above(path, run)), None)
    if not above or above == here or not (earlier := _earlier(recipe)):
        return name
    if name not in (*models_named_in(earlier.recipe), earlier.recipe.tokenizer):
        return name
    stored = earlier.recipe.storage
    if not here or storage.lasting(stored) != earlier.run.storage_root:
        return above + ending
    # Only a relative storage shows that the run began in this working folder.
    if stored.startswith(("/", "~", "file:")) and not os.path.samefile(here, above):
        warn_once(
            f"Warning: {path} is taken to be {here}, but {earlier.run.uri} may have begun with {above}. "
            "If it did, stop now, and run the command from the folder in which it began."
        )
    return name


def _holds_model(folder: str) -> bool:
    return any(
        storage.exists(storage.join(folder, one)) for one in ("config.json", ADAPTER_CONFIG, "run.json")
    )
