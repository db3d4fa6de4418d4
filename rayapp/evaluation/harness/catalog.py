"""Load lm-eval's tasks by name, from the hub or from a folder. Importing this imports lm-eval."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import numpy as np
from lm_eval import defaults
from lm_eval.api.group import Group
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from rayapp.errors import UserError, brief, first_few
from rayapp.evaluation.harness.checks import check_group
from rayapp.evaluation.harness.local_data import find_splits, with_local_data
from rayapp.models.patching import environment_flag, patched
from rayapp.recipe.evaluation import Tasks, is_task_file
from rayapp.recipe.section import suggestion

_STOCK = Path(lm_eval.tasks.__file__).parent
_LABELS = ("task", "task_alias", "tag", "metadata")
Note = Callable[[str], None]


@contextmanager
def running(settings: Tasks) -> Iterator[None]:
    """lm-eval with the seeds of its own command, and without its progress bars and remarks."""
    states, logger = (random.getstate(), np.random.get_state()), logging.getLogger("lm_eval")
    level, had_bars = logger.level, datasets.is_progress_bar_enabled()
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
    logger.setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    try:
        with (
            patched("lm_eval.api.task.tqdm", lambda items, **_: items),
            environment_flag("HF_ALLOW_CODE_EVAL", "1") if settings.allow_code else nullcontext(),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        logger.setLevel(level)
        if had_bars:
            datasets.enable_progress_bars()


def load(settings: Tasks, note: Note) -> dict[str, Any]:
    """What lm-eval's `evaluate` takes: `tasks` and `groups`, each by name."""
    entries, index = _entries(settings.names)
    factory, tasks, groups = _Factory(settings, note), dict[str, Any](), dict[str, Any]()
    for entry in entries:
        factory.without_data.clear()
        with _explained(entry.name):
            built = factory.build(entry, registry=index)
        own = list(filter(_has_tasks, built if isinstance(built, list) else [built]))
        if lacking := factory.without_data:
            if not own:
                raise UserError(f"{settings.data} has no folder for {entry.name}, such as {lacking[0]}.")
            note(
                f"Warning: {entry.name} lacks {len(lacking)} of its tasks, as {settings.data} has no {first_few(lacking, 2)}."
            )
        for one in own:
            if isinstance(one, Group):
                groups |= {group.name: group for group in (one, *one.get_all_groups())}
            tasks |= {
                task.task_name: task for task in (one.get_all_tasks() if isinstance(one, Group) else [one])
            }
    for group in groups.values():
        check_group(group, note)
    for name, task in tasks.items():
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task {name} needs images or audio, and rayapp evaluates on text.")
        own_shots = task.get_config("num_fewshot")
        if own_shots == 0 and settings.shots:
            note(f"Warning: {name} is defined to take no shots, so it gets none.")
        task.set_config(
            "num_fewshot", own_shots or 0 if settings.shots is None or own_shots == 0 else settings.shots
        )
    return {"tasks": tasks, "groups": groups}


def _is_stock(entry: Entry) -> bool:
    return bool(entry.yaml_path and entry.yaml_path.is_relative_to(_STOCK))


def _has_tasks(built: Any) -> bool:
    return built is not None and (not isinstance(built, Group) or bool(built.get_all_tasks()))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # From the hub, a task's template or its own code.
        hint = " Without the hub, name a folder with --data, or `data` in a recipe." * isinstance(
            error, OSError
        )
        raise UserError(
            f"Cannot load the task {name}: {type(error).__name__}: {brief(error).rstrip('.')}.{hint}"
        ) from None


class _Factory(TaskFactory):
    def __init__(self, settings: Tasks, note: Note) -> None:
        super().__init__()
        self._settings, self._note = settings, note
        self.without_data: list[str] = []
        self._definitions: dict[str, Any] = {}

    def _require_one_definition(self, name: str, definition: Any) -> None:
        if self._definitions.setdefault(name, definition) != definition:
            raise UserError(
                f"Two different tasks are named {name}. Give one a name of its own, or score them one at a time."
            )

    def _build_group(self, group_name: str, raw_cfg: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        self._require_one_definition(group_name, list(_member_names(raw_cfg)))
        return super()._build_group(group_name, raw_cfg, *arguments, **options)

    def _load_full_config(self, entry: Entry, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config = super()._load_full_config(entry, overrides)
        if entry.kind is Kind.TASK and callable(config.get("process_docs")):
            config["process_docs"] = _once_for_each_split(config["process_docs"])
        return config

    def _build_task(self, entry: Entry, overrides: dict[str, Any] | None) -> Any:
        """None for a task that the folder of data lacks."""
        # Its functions are not imported yet, since some run code when they are.
        config = (load_yaml(entry.yaml_path, resolve_func=False) if entry.yaml_path else entry.cfg or {}) | (
            overrides or {}
        )
        self._require_one_definition(entry.name, {key: config[key] for key in config if key not in _LABELS})
        settings = self._settings
        if config.get("unsafe_code") and not settings.allow_code:
            raise UserError(
                f"The task {entry.name} runs the code that the model writes, on this machine and with your rights. "
                "To allow that, give --allow-code, or `allow_code: true` in a recipe."
            )
        if settings.data:
            if splits := find_splits(settings.data, entry.name, config):
                shots = config.get("num_fewshot") if settings.shots is None else settings.shots
                overrides = (overrides or {}) | with_local_data(
                    entry, config, splits, bool(shots), self._note
                )
            elif _is_stock(entry):
                self.without_data.append(entry.name)
                return None
        return super()._build_task(entry, overrides)

    def _build_group_members(self, *arguments: Any, **options: Any) -> list[Any]:
        return list(filter(_has_tasks, super()._build_group_members(*arguments, **options)))


def _once_for_each_split(process: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """lm-eval calls it for the prompts and again for the scores, and some tasks shuffle their choices in it."""
    done: dict[int, tuple[Any, Any]] = {}

    def once(split: Any) -> Any:
        if id(split) not in done:
            done[id(split)] = split, process(split)
        return done[id(split)][1]

    return once


def _entries(names: list[str]) -> tuple[list[Entry], dict[str, Entry]]:
    """Indexing all of lm-eval's 14,000 files takes 20 s, so the folders with a similar name are tried first."""
    index: dict[str, Entry] = {}
    folders = [one for one in _STOCK.iterdir() if one.is_dir()]
    indexed: set[Path] = set()

    def add(some: list[Path]) -> None:
        for folder in sorted(set(some) - indexed):
            for name, entry in TaskIndex.build([folder]).items():
                if index.setdefault(name, entry).kind is entry.kind is Kind.TAG:
                    index[name].tags |= entry.tags
        indexed.update(some)

    def find(name: str, in_stock_group: bool = False) -> Entry | None:
        similar = [one for one in folders if f"{name}_".startswith(f"{one.name}_")]
        for some in *([one] for one in sorted(similar, key=lambda one: -len(one.name))), folders:
            if name not in index:
                add(some)
        entry = index.get(name)
        # A tag may have tasks in any folder. Those that lm-eval's groups are made of, as MMLU's, have not.
        if entry and entry.kind is Kind.TAG and not in_stock_group and _is_stock(index[min(entry.tags)]):
            add(folders)
        return entry

    def with_members(entry: Entry) -> Entry:
        for name in _member_names(entry.cfg or {}) if entry.kind is Kind.GROUP else ():
            if member := find(name, _is_stock(entry)):
                with_members(member)
        return entry

    entries = []
    for name in dict.fromkeys(names):
        entry = _own_entry(name, index) if is_task_file(name) else find(name)
        if not entry:
            raise UserError(
                f"lm-eval has no task {name!r:.80}.{suggestion(name, index, 0.7)} A task file's name ends in .yaml."
            )
        entries.append(with_members(entry))
    return entries, index


def _member_names(config: dict[str, Any]) -> Iterator[str]:
    members = config.get("task") or []
    for member in members if isinstance(members, list) else [members]:
        if isinstance(member, str):
            yield member
        else:
            yield from _member_names(member) if member.get("task") else [member["group"]]


def _own_entry(name: str, index: dict[str, Entry]) -> Entry:
    """A group's members may be in the files beside it."""
    path, own = Path(name).expanduser().resolve(), dict[str, Entry]()
    if not path.is_file():
        raise UserError(f"There is no task file {name}.")
    with _explained(name):
        TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, own)
    entry = next(iter(own.values()))
    if entry.kind is Kind.GROUP:
        index.update(TaskIndex.build([path.parent]))
    return entry
