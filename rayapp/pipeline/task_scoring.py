"""Score a run's checkpoint or its model on its tasks, wholly on one worker."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from rayapp import storage
from rayapp.cluster import Devices, Fitter, TrialFunction, Worker
from rayapp.errors import UserError
from rayapp.evaluation.harness.task import HarnessTask
from rayapp.pipeline.checkpoint_models import held, write_checkpoints
from rayapp.pipeline.evaluating import examine, start_worker
from rayapp.pipeline.scratch import scratch_scope
from rayapp.recipe import Recipe
from rayapp.runs.activity import Phase, begin_phase
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.events import EventHandler, Scored
from rayapp.runs.folder import RunFolder
from rayapp.runs.results import RunResult
from rayapp.runs.step_scores import StepScores


class ScoringJob(NamedTuple):
    run: RunFolder
    recipe: Recipe
    """With its base located."""
    working_folder: str
    """The driver's. Task files, and the files that they name, may be relative to it."""

    @classmethod
    def of(cls, run: RunFolder, recipe: Recipe) -> Self:
        """On the driver."""
        if (tasks := recipe.evaluate.tasks) and tasks.data:
            tasks = tasks.model_copy(update={"data": storage.find(tasks.data) or tasks.data})
            recipe = recipe.model_copy(
                update={"evaluate": recipe.evaluate.model_copy(update={"tasks": tasks})}
            )
        return cls(run, recipe, os.getcwd())

    def checkpoint(self, checkpoint: Checkpoint, devices: Devices) -> Scored:
        with scratch_scope() as scratch:
            folder = scratch.folder_for(self.run)
            with held(self.run, [checkpoint]) as checkpoints:
                write_checkpoints(self.run, self.recipe, checkpoints, "float32", Path(folder))
            return self._model(folder, checkpoint.step, devices)

    def on_devices(self, devices: Devices) -> Callable[[Checkpoint], Scored]:
        return lambda checkpoint: self.checkpoint(checkpoint, devices)

    def finished_model(self, step: int, worker: Worker) -> Scored:
        """For a trial's workers, of which the first does the work."""
        begin_phase(Phase.FINISHING, step)
        if worker.rank:
            return Scored(step, {}, [])
        return self._model(self.run.path("model"), step, Devices((worker.device,), worker.threads))

    def _model(self, folder: str, step: int, devices: Devices) -> Scored:
        settings = self.recipe.evaluate.tasks
        assert settings
        with contextlib.chdir(self.working_folder if os.path.isdir(self.working_folder) else "."):
            task = HarnessTask(settings)
        info = examine(folder, self.recipe.model.trust_remote_code)
        batches = task.batches(info, info.load_tokenizer(), lambda _: None)
        work = start_worker(
            HarnessTask.predictor, settings, info, self.recipe.cluster.gpu_memory_limit, devices
        )
        return task.scored(step, task.score([one for batch in batches for one in work(batch)[1]]).scores)


def train_and_score(
    train: TrialFunction[RunResult],
    job: ScoringJob,
    name: str,
    cluster: Fitter,
    on_event: EventHandler,
    stop: threading.Event,
) -> RunResult | None:
    """A trial that is ranked by the `TASK/METRIC` that `name` gives."""
    if not (result := train(cluster, on_event, stop)):
        return None
    if not (scored := cluster.fit(functools.partial(job.finished_model, result.model_step), on_event, stop)):
        return None
    if name not in scored.scores:
        raise UserError(f"Its model has no finite score for {name}.")
    StepScores(job.run, job.recipe, result.steps).write(scored)
    on_event(scored)
    return result
