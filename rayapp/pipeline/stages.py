"""The optional stages after training: quantizing and evaluating the model."""

import functools
import threading
from dataclasses import replace

from rayapp import storage
from rayapp.cluster import connect
from rayapp.data.order.streaming import order_of
from rayapp.errors import Damaged
from rayapp.evaluation.calibration_rows import calibration_text
from rayapp.evaluation.custom import CustomTask
from rayapp.evaluation.harness.task import HarnessTask
from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.evaluation.squad import SquadTask
from rayapp.evaluation.task import ModelInfo, Task
from rayapp.imports import quick_imports
from rayapp.pipeline.checkpoint_scorer import CheckpointScorer, prune_scored
from rayapp.pipeline.evaluating import evaluate, examine, read_scores
from rayapp.pipeline.locating import with_located_model
from rayapp.pipeline.quantize import write_int8
from rayapp.recipe import Model, Recipe
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import CustomEvaluation, Perplexity, Squad, Tasks
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import Trackers
from rayapp.runs.events import Event
from rayapp.runs.exports import check_export
from rayapp.runs.folder import RunFolder
from rayapp.runs.results import RunResult, Scores
from rayapp.runs.step_scores import StepScores

FORMAT = 2
TASKS: dict[type, type[Task]] = {
    Tasks: HarnessTask,
    Squad: SquadTask,
    Perplexity: PerplexityTask,
    CustomEvaluation: CustomTask,
}


def require_inputs(recipe: Recipe) -> None:
    """Check the stages before training, so that a mistake does not wait for its end."""
    for settings in recipe.evaluate.by_name().values():
        TASKS[type(settings)].from_recipe(settings, recipe, [])
    if recipe.quantize and recipe.quantize.calibration:
        calibration_text(recipe.quantize, [])
    if recipe.quantize and (recipe.quantize.skip or recipe.quantize.group_size):
        with quick_imports():
            from rayapp.models import build, config, kernels, quantizing
        located = with_located_model(recipe)
        plain = kernels.without_hub_kernels(config.load_config(located))  # The driver may have no GPU.
        outline = build.create(plain, located.model, "meta")
        inputs = quantizing.layers_to_quantize(outline, recipe.quantize.skip)
        quantizing.choose_scheme(recipe.quantize, inputs, lambda _: None)


def scores_of(run: RunFolder) -> dict[str, list[Scores]]:
    """The scores of the run's current model, by evaluation."""
    names = (name for name in stages_done(run) if storage.exists(run.path("scores", name, "scores.json")))
    return {name: read_scores(run.path("scores", name)) for name in sorted(names)}


def check_stage(run: RunFolder, name: str) -> None:
    """Raise Damaged unless the stage's output is intact."""
    if name == "quantize":
        check_export(run.path("quantized"))
        return
    if not storage.exists(uri := run.path("scores", name, "scores.json")):
        raise Damaged(uri, "")
    read_scores(run.path("scores", name))
    if _read_record(run)[1].get(name) not in (None, storage.file_checksum(uri)):
        raise Damaged(uri, "it holds other scores than this run's")


def stages_done(run: RunFolder) -> dict[str, str]:
    return _read_record(run)[0]


def _read_record(run: RunFolder) -> tuple[dict[str, str], dict[str, str]]:
    """By stage: the digest of its settings, and the checksum of its scores."""
    uri, remedy = run.path("stages.json"), "Run `rayapp train` again to have the last stages done again."
    content = storage.read_checked_json(uri, FORMAT, remedy) if storage.exists(uri) else {"done": {}}
    with storage.parsing(uri, remedy):
        return dict(content["done"]), dict(content.get("scores", {}))


class Stages:
    """Each stage runs once for a model and its settings, so that a rerun does only what is missing."""

    def __init__(self, recipe: Recipe, run: RunFolder, result: RunResult) -> None:
        self._recipe, self._run, self._result = recipe, run, result
        # Without the other defaults, so that a copy from before those keys still counts as done.
        quantize = recipe.quantize and {"skip": []} | recipe.quantize.model_dump(exclude_defaults=True)
        self._wanted = {"quantize": storage.digest(quantize)} if quantize else {}
        for name, settings in recipe.evaluate.by_name().items():
            self._wanted[name] = storage.digest(quantize, TASKS[type(settings)].fingerprint(settings))
        try:
            self._done, self._checksums = _read_record(run)
        except Damaged:  # Then no stage counts as done.
            self._done, self._checksums = {}, {}

    @functools.cached_property
    def pending(self) -> list[str]:
        current = {name for name, _ in self._wanted.items() & self._done.items()}
        return [name for name in self._wanted if not (name in current and self._is_intact(name))]

    @functools.cached_property
    def _step_scores(self) -> StepScores:
        return StepScores(self._run, with_located_model(self._recipe, self._run), self._result.steps)

    def complete(self, local: bool, progress: Progress) -> RunResult:
        for name in self.pending:
            # Scores that the recipe no longer asks for would describe a replaced int8 model.
            kept = self._wanted if name == "quantize" else self._done
            self._record({key: digest for key, digest in self._done.items() if key in kept and key != name})
            if name == "quantize":
                self._quantize(progress)
            else:
                self._evaluate(name, local, progress)
            self._record(self._done | {name: self._wanted[name]})
        names = sorted(self._recipe.evaluate.by_name())
        scores = {name: read_scores(self._run.path("scores", name)) for name in names}
        return replace(self._result, scores=scores)

    def _is_intact(self, name: str) -> bool:
        try:
            check_stage(self._run, name)
        except Damaged:
            return False
        return True

    def _quantize(self, progress: Progress) -> None:
        assert self._recipe.quantize
        trust, folder = self._recipe.model.trust_remote_code, self._run.path("quantized")
        model = Model(pretrained=self._run.path("model"), trust_remote_code=trust)
        # A damaged folder is moved aside: overwriting might be refused, and the change may be deliberate.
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
        recipe, run, folder = self._recipe, self._run, self._run.path("scores", name)
        models = [
            replace(examine(run.path(model), recipe.model.trust_remote_code), name=model)
            for model in (["model", "quantized"] if recipe.quantize else ["model"])
        ]
        # Any number of workers gives the same scores, so none is waited for.
        most = recipe.cluster.most_workers
        cluster = recipe.cluster.model_copy(update={"workers": (1, most) if most else "auto"})
        settings = recipe.evaluate.by_name()[name]
        task = TASKS[type(settings)].from_recipe(settings, recipe, models)
        storage.remove_folder(folder)
        if isinstance(task, HarnessTask):
            self._score_tasks(task, models, cluster, local, progress)
        else:
            evaluate(models, task, cluster, local, progress, folder)
        self._checksums[name] = storage.file_checksum(storage.join(folder, "scores.json"))

    def _score_tasks(
        self, task: HarnessTask, models: list[ModelInfo], cluster: Cluster, local: bool, progress: Progress
    ) -> None:
        """First the checkpoints that training has left unscored. All join the run's curves and its trackers."""
        recipe, run, scores = self._recipe, self._run, self._step_scores
        with Trackers(progress.note) as trackers:
            tracked = trackers.open(recipe, run)

            def on_event(event: Event) -> None:
                progress.show(event)
                tracked.add(event)

            with connect(run.path("logs"), local, progress.note, cluster, runs=1) as pool:
                CheckpointScorer(scores, pool, on_event, lambda: None).score_remaining(threading.Event())
            first, *_ = evaluate(models, task, cluster, local, progress, run.path("scores", "tasks"))
            if not recipe.best_task:  # Then its step has been scored.
                scores.write(scored := task.scored(self._result.model_step, first.scores))
                tracked.add(scored)
            tracked.close("completed")
        if recipe.evaluate.every:
            prune_scored(scores, self._result, order_of(*run.frozen()).schedule.last_constant_step)

    def _record(self, done: dict[str, str]) -> None:
        self._done = done
        checksums = {name: self._checksums[name] for name in done if name in self._checksums}
        content = {"format": FORMAT, "done": done, "scores": checksums}
        storage.write_checked_json(self._run.path("stages.json"), content, indent=2)
