"""The files that `data.decontaminate` names. A task's name stands for a file of its scored items."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from rayapp import storage
from rayapp.data.read.files import InputFile, find_files
from rayapp.errors import UserError
from rayapp.evaluation.harness.task import load_tasks
from rayapp.recipe import Recipe
from rayapp.recipe.evaluation import Tasks, is_task_file


def benchmark_files(recipe: Recipe, folder: str, warn: Callable[[str], None]) -> list[InputFile]:
    settings, evaluated = recipe.data.decontaminate, recipe.evaluate.tasks
    assert settings
    data, files = settings.data or (evaluated.data if evaluated else None), list[InputFile]()
    for name in settings.files:
        is_task = is_task_file(name) or (re.fullmatch(r"[\w-]+", name) and not storage.find(name))
        try:
            files += [_task_file(name, data, folder, warn)] if is_task else find_files([name])
        except UserError as error:
            taken = f"{name} matches no file, so it is taken for a task. " * bool(
                is_task and not is_task_file(name)
            )
            raise UserError(f"data.decontaminate: {taken}{error}") from None
    return list({file.uri: file for file in files}.values())


def _task_file(name: str, data: str | None, folder: str, warn: Callable[[str], None]) -> InputFile:
    """Both the items as stored and as the task rewrites them, since a page may quote either."""
    settings = Tasks(names=[name], data=data, shots=0, allow_code=True)  # No model writes any here.
    lines: list[str] = []
    for task in load_tasks(settings, lambda text: warn(text.removeprefix("Warning: ")))["tasks"].values():
        split = task.config.test_split or task.config.validation_split
        stored = task.dataset[split] if split in getattr(task, "dataset", {}) else ()
        lines += (json.dumps(one, default=str) for docs in (stored, task.eval_docs) for one in docs)
    content = "\n".join(dict.fromkeys(lines))
    if not storage.exists(uri := storage.join(folder, "tasks", f"{storage.digest(content)}.jsonl")):
        storage.write_bytes(uri, content.encode())
    (file,) = find_files([uri])
    return replace(file, name=name)
