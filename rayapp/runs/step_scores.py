"""The scores of a run's checkpoints on `evaluate.tasks`, one file for each step. See docs/storage.md."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from rayapp import storage
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.runs.events import Scored
from rayapp.runs.folder import RunFolder

FORMAT = 2
FOLDER = "task_scores"
_FILE_NAME = re.compile(r"step-(\d+)-(\w+)\.json")
_REMEDY = "Delete it. If its checkpoint is still there, it is scored again."


class AwaitingScores(UserError):
    """The last step is taken, and the best is not known until the remaining checkpoints have been scored."""


class _File(NamedTuple):
    step: int
    settings: str
    uri: str


def _files(run: RunFolder) -> list[_File]:
    """In the order of their steps."""
    matches = filter(None, map(_FILE_NAME.fullmatch, storage.list_names(run.path(FOLDER))))
    return sorted(_File(int(one[1]), one[2], run.path(FOLDER, one[0])) for one in matches)


def _read(file: _File) -> Scored:
    content = storage.read_checked_json(file.uri, FORMAT, _REMEDY)
    with storage.parsing(file.uri, _REMEDY):
        return Scored(file.step, dict(content["scores"]), list(content["lower_is_better"]))


def latest_scores(run: RunFolder, most: int | None = None) -> list[Scored]:
    """Those that were made with the settings of the last scored step, earliest first."""
    files = _files(run)
    with ThreadPoolExecutor(16) as pool:
        return list(
            pool.map(_read, [one for one in files if one.settings == files[-1].settings][-(most or 0) :])
        )


def check_scores(run: RunFolder) -> None:
    for file in _files(run):
        _read(file)


def remove_scores(run: RunFolder, after: int) -> None:
    """Steps that are taken again may give other weights."""
    for file in (one for one in _files(run) if one.step > after):
        storage.remove(file.uri)


@dataclass(frozen=True)
class StepScores:
    """Which steps a recipe wants scored, and their scores with its settings."""

    run: RunFolder
    recipe: Recipe
    last_step: int

    @property
    def _settings(self) -> str:
        assert self.recipe.evaluate.tasks
        # The same data may be found under another path.
        return storage.digest(self.recipe.evaluate.tasks.model_dump(exclude={"data", "allow_code"}))[:12]

    def is_due(self, step: int) -> bool:
        """The finished model is scored by the run's last stage, unless the last step must compete to be it."""
        every = self.recipe.evaluate.every
        return bool(every and (self.recipe.best_task if step == self.last_step else step % every == 0))

    def waiting(self, saved: list[int]) -> list[int]:
        """Those of the saved steps that are still to be scored."""
        scored = {file.step for file in self._own()}
        return sorted(step for step in saved if self.is_due(step) and step not in scored)

    def best(self, saved: list[int]) -> int | None:
        """The earliest of the saved steps with the best value of what `train.keep_best` names."""
        name = self.recipe.best_task
        found = [_read(file) for file in self._own() if name and file.step in saved]
        costs = [(one.cost(str(name)), one.step) for one in found if name in one.scores]
        return min(costs)[1] if costs else None

    def write(self, scored: Scored) -> None:
        content = {"format": FORMAT, "scores": scored.scores, "lower_is_better": scored.lower_is_better}
        uri = self.run.path(FOLDER, f"step-{scored.step:08d}-{self._settings}.json")
        storage.write_checked_json(uri, content, indent=2)
        for file in (one for one in _files(self.run) if one.step == scored.step and one.uri != uri):
            storage.remove(file.uri)

    def _own(self) -> list[_File]:
        settings = self._settings
        return [file for file in _files(self.run) if file.settings == settings]
