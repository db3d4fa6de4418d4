"""Reads a recipe from a file or a mapping, or from the folder of a run or a sweep."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rayapp import storage
from rayapp.errors import UserError
from rayapp.pipeline.locating import found_above
from rayapp.recipe import Draft, Overrides, Recipe, RecipeLike
from rayapp.recipe.evaluation import is_task_file
from rayapp.recipe.functions import CODE_NAME
from rayapp.recipe.loading import flat_keys
from rayapp.recipe.sweep import Range
from rayapp.runs.folder import RunFolder
from rayapp.runs.model_names import find_run, split_step
from rayapp.sweeps.folder import SweepFolder

_NAMES_CODE = ("transform", "function", "functions", "filters", "objective")
_NAMES_TASKS = ("names", "files", "decontaminate", "rank_by")
_ALLOWS_CODE = ("trust_remote_code", "allow_code")
_STORED_CODE = "\0code that only the stored recipe names"
# Their defaults depend on keys that can be swept.
_DERIVED = ("tokenizer", "train.optimizer", "train.learning_rate", "train.steps", "train.epochs")


def read_recipe(recipe: RecipeLike, overrides: Overrides, command: str = "") -> Recipe:
    return read_draft(recipe, overrides, command).overridden(overrides).check()


def read_draft(recipe: RecipeLike, overrides: Overrides, command: str = "") -> Draft:
    """The draft without the overrides. `command` is `train` or `sweep` if it will train."""
    if isinstance(recipe, Mapping) or not (run := _find_folder(os.fspath(recipe))):
        return Draft.read(recipe)
    origin, sweep = os.fspath(recipe), SweepFolder(run)
    is_sweep = sweep.exists() and (command == "sweep" or not storage.exists(run.path("run.json")))
    stored = sweep.frozen().recipe if is_sweep else run.frozen().recipe
    content = json.loads(json.dumps(stored.model_dump())) | {"name": run.name, "storage": run.storage_root}
    if is_sweep:
        content = _without_defaults(content, sweep)
    elif stored.tokenizer == (stored.model.pretrained or stored.train.teacher):  # So that it follows another.
        content["tokenizer"] = None
    if overrides or not run.result():  # A finished run's evaluations are not to count as changed.
        content["evaluate"] = _with_found_files(content["evaluate"], run)
    # Before its first saved step, a run's shards are found from its input.
    if not (command or is_sweep or run.result() or run.checkpoints().newest()):
        content["data"] = _with_found_files(content["data"], run)
    _require_code_named(Draft(origin, content), overrides)

    if Draft(origin, content).overridden(overrides).content["name"] == run.name:
        if run.sweep and command:
            raise UserError(
                f"{origin} is a trial, which its sweep trains. Add name=NAME to start a run like it."
            )
        if is_sweep and command == "train":
            raise UserError(f"{origin} is a sweep. Resume it with `rayapp sweep`, or train its best.yaml.")
        content["storage"] = run.uri.rpartition("/")[0]
    return Draft(origin, content)


def _find_folder(name: str) -> RunFolder | None:
    if name.startswith(("http://", "https://")) or (
        name.endswith((".yaml", ".yml")) and not os.path.isdir(name)
    ):
        return None
    if (named := split_step(name)) and (run := find_run(name)):
        raise UserError(
            f"{name} names a model. The run's recipe is {named.run}, "
            f"and to branch from that step, add: name=NAME train.init_from={run.uri}@{named.step}"
        )
    if not (folder := storage.find(name)):
        return None
    # A link such as `latest`. A run that was only moved to another disk keeps its storage.
    if os.path.islink(folder):
        target = os.path.realpath(folder)
        has_shards = storage.exists(RunFolder.at(target).tokens_folder)
        folder = target if has_shards else folder
    if any(storage.exists(storage.join(folder, one)) for one in ("run.json", "sweep.json", "checkpoints")):
        return RunFolder.at(folder)
    if os.path.isdir(folder):
        raise UserError(
            f"{name} is a folder, and not that of a run or a sweep. Name one of those, or a YAML file."
        )
    return None


def _require_code_named(draft: Draft, overrides: Overrides) -> None:
    """A folder may have been downloaded, so the overrides must replace or repeat each key that would run code."""
    marked = Draft(draft.origin, _with_code_marked(draft.content, "")).overridden(overrides).content
    keys = [key for key, value in flat_keys(marked).items() if repr(_STORED_CODE) in repr(value)]
    if keys:
        values = flat_keys(draft.content)
        written = (values[key] if isinstance(values[key], str) else json.dumps(values[key]) for key in keys)
        repeated = shlex.join(f"{key}={value}" for key, value in zip(keys, written, strict=True))
        raise UserError(
            f"The recipe stored in {draft.origin} would run code, which only you can ask for. "
            f"If you trust that code, add: {repeated}"
        )


def _with_code_marked(value: Any, key: str) -> Any:
    """`key` is the last part of the value's key. The values of a swept key are those of its range."""
    if isinstance(value, dict):
        return {
            name: _with_code_marked(one, key if name in Range.model_fields else name.rpartition(".")[2])
            for name, one in value.items()
        }
    if isinstance(value, list):
        return [_with_code_marked(one, key) for one in value]
    names_code = key in _NAMES_CODE and re.fullmatch(CODE_NAME, str(value))
    names_task_file = key in _NAMES_TASKS and is_task_file(str(value))  # Such a file may name functions.
    return _STORED_CODE if names_code or names_task_file or (key in _ALLOWS_CODE and value) else value


def _without_defaults(content: dict[str, Any], sweep: SweepFolder) -> dict[str, Any]:
    """Removes the defaults that were filled in, which must follow each trial's values as they did before.

    A value may also have been written and equal its default. The trials so far then show that.
    """

    def value_of(content: dict[str, Any], key: str, values: dict[str, Any]) -> Any:
        with suppress(UserError, ValueError):
            recipe = Recipe.model_validate(Draft("", content).overridden(values).content)
            return _at(recipe.with_defaults().model_dump(), key)
        return "invalid"

    trials = sweep.trials()
    for key in _DERIVED:
        shorter = json.loads(json.dumps(content))
        (shorter["train"] if "." in key else shorter).pop(key.rpartition(".")[2])
        if value_of(shorter, key, {}) != value_of(content, key, {}):
            continue
        telling = (
            (run, written)
            for trial in trials
            if (written := value_of(content, key, trial.values)) != value_of(shorter, key, trial.values)
            and storage.exists((run := sweep.run_of(trial)).path("run.json"))
        )
        if not any(_at(run.frozen().recipe.model_dump(), key) == written for run, written in telling):
            content = shorter
    return content


def _at(content: dict[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    return content[section][name] if section else content[name]


def _with_found_files(value: Any, run: RunFolder, key: str = "") -> Any:
    """Completes the paths that were relative to the working folder in which the run began."""
    if isinstance(value, dict):
        return {
            name: one if name == "settings" else _with_found_files(one, run, name)
            for name, one in value.items()
        }
    if isinstance(value, list):
        return [_with_found_files(one, run, key) for one in value]
    if (
        key in ("path", "validation", "shots_from", "files", "classifier", "data")
        and isinstance(value, str)
        and (above := found_above(value, run))
        and not storage.find(value)
    ):
        return above[0]
    return value
