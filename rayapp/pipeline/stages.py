"""What follows training if the recipe asks for it: quantizing and evaluating the model."""

import functools
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.evaluation.squad import SquadTask
from rayapp.evaluation.task import Subject, Task
from rayapp.imports import quick_imports
from rayapp.pipeline.evaluating import Scores, evaluate, examine, read_scores
from rayapp.pipeline.inputs import with_located_model
from rayapp.pipeline.quantize import write_int8
from rayapp.recipe import Model, Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.exports import check_export
from rayapp.runs.folder import RunFolder, RunResult

FORMAT = 2


def require_inputs(recipe: Recipe) -> None:
    """Before training, so that a mistake does not wait for its end."""
    for name in recipe.evaluate.by_name():
        _task(recipe, name, [])
    if recipe.quantize and recipe.quantize.skip:
        with quick_imports():
            from rayapp.models import build, config, kernels, quantizing
        located = with_located_model(recipe)
        plain = kernels.without_hub_kernels(config.load_config(located))  # The driver may have no GPU.
        outline = build.create(plain, located.model, "meta")
        quantizing.layers_to_quantize(outline, recipe.quantize.skip)


def scores_of(run: RunFolder) -> dict[str, list[Scores]]:
    """By evaluation, for the model that the run has now."""
    done = stages_done(run)
    names = (name for name in done if storage.exists(run.path("scores", name, "scores.json")))
    return {name: read_scores(run.path("scores", name)) for name in sorted(names)}


def check_stage(run: RunFolder, name: str) -> None:
    """Raises Damaged unless what it made is intact."""
    if name == "quantize":
        check_export(run.path("quantized"))
        return
    if not storage.exists(uri := run.path("scores", name, "scores.json")):
        raise Damaged(uri, "")
    read_scores(run.path("scores", name))
    if _read(run).get("scores", {}).get(name) not in (None, storage.file_checksum(uri)):
        raise Damaged(uri, "it holds other scores than this run's")


def stages_done(run: RunFolder) -> dict[str, str]:
    return _read(run)["done"]


def _read(run: RunFolder) -> dict[str, Any]:
    uri, remedy = run.path("stages.json"), "Run `rayapp train` again to have the last stages done again."
    if not storage.exists(uri):
        return {"done": {}}
    content = storage.read_checked_json(uri, FORMAT, remedy)
    with storage.parsing(uri, remedy):
        return content | {"done": dict(content["done"])}


class Stages:
    """Each is done once for a model and its settings, so that a rerun does only what is missing."""

    def __init__(self, recipe: Recipe, run: RunFolder, result: RunResult) -> None:
        self._recipe, self._run, self._result = recipe, run, result
        quantize = recipe.quantize and recipe.quantize.model_dump()
        self._wanted = {"quantize": storage.digest(quantize)} if quantize else {}
        self._wanted |= {
            name: storage.digest(quantize, one.model_dump())
            for name, one in recipe.evaluate.by_name().items()
        }

    @functools.cached_property
    def pending(self) -> list[str]:
        done = _done(self._run) if self._wanted else {}
        return [
            name
            for name, digest in self._wanted.items()
            if done.get(name) != digest or not self._is_intact(name)
        ]

    def complete(self, local: bool, progress: Progress) -> RunResult:
        for name in self.pending:
            # Scores that the recipe no longer asks for would describe a replaced int8 model.
            for outdated in {
                name,
                *(_done(self._run).keys() - self._wanted.keys() if name == "quantize" else ()),
            }:
                self._record(outdated, None)
            if name == "quantize":
                self._quantize(progress)
            else:
                self._evaluate(name, local, progress)
            self._record(name, self._wanted[name])
        scores = scores_of(self._run) if self._wanted else {}
        return replace(self._result, scores={name: scores[name] for name in scores if name in self._wanted})

    def _is_intact(self, name: str) -> bool:
        try:
            check_stage(self._run, name)
        except Damaged:
            return False
        return True

    def _quantize(self, progress: Progress) -> None:
        assert self._recipe.quantize
        model = Model(
            pretrained=self._run.path("model"), trust_remote_code=self._recipe.model.trust_remote_code
        )
        folder = self._run.path("quantized")
        # It might not pass for a model, and so not be overwritten; and it may have been changed on purpose.
        if storage.exists(folder) and not self._is_intact("quantize"):
            storage.move_folder(folder, f"{folder}.damaged")
            progress.note(
                f"{folder} is damaged. What was left of it is in {folder}.damaged, which may be deleted."
            )
        made = write_int8(model, self._recipe.quantize, folder, True, progress)
        progress.note(
            f"Quantized from {made.size_before / 1e6:,.1f} to {made.size_after / 1e6:,.1f} MB in {made.folder}"
        )

    def _evaluate(self, name: str, local: bool, progress: Progress) -> None:
        recipe, run = self._recipe, self._run
        subjects = [
            replace(examine(run.path(folder), recipe.model.trust_remote_code), name=folder)
            for folder in ["model", "quantized"][: 2 if recipe.quantize else 1]
        ]
        # Any number of workers gives the same scores, so none is waited for.
        most = recipe.cluster.most_workers
        cluster = recipe.cluster.model_copy(update={"workers": (1, most) if most else "auto"})
        task = _task(recipe, name, subjects)
        storage.remove_folder(run.path("scores", name))
        evaluate(subjects, task, cluster, local, progress, run.path("scores", name))

    def _record(self, name: str, digest: str | None) -> None:
        done = {key: value for key, value in (_done(self._run) | {name: digest}).items() if value}
        scores = _read(self._run).get("scores", {}) if done.keys() - {name} else {}
        if digest and name != "quantize":
            scores[name] = storage.file_checksum(self._run.path("scores", name, "scores.json"))
        content = {
            "format": FORMAT,
            "done": done,
            "scores": {key: scores[key] for key in done if key in scores},
        }
        storage.write_checked_json(self._run.path("stages.json"), content, indent=2)


def _task(recipe: Recipe, name: str, subjects: list[Subject]) -> Task:
    settings = getattr(recipe.evaluate, name)
    if name == "squad":
        return SquadTask(settings)
    if recipe.model.architecture and not settings.sequence_length:  # It has never seen a later position.
        settings = settings.model_copy(update={"sequence_length": recipe.data.sequence_length})
    return PerplexityTask(settings, subjects)


def _done(run: RunFolder) -> dict[str, str]:
    """If the record is damaged, none counts as done."""
    with suppress(Damaged):
        return stages_done(run)
    return {}
