"""Send steps to MLflow and Weights & Biases, from the driver. A tracker that fails never stops training."""

import functools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self

from rayapp import storage
from rayapp.errors import brief
from rayapp.recipe import Recipe
from rayapp.recipe.extras import require_extra
from rayapp.recipe.loading import flat_keys
from rayapp.recipe.outputs import Tracking
from rayapp.runs.events import Event, Scored, StepDone
from rayapp.runs.folder import RunFolder
from rayapp.runs.scalars import scalars
from rayapp.sweeps.folder import UNSCORED
from rayapp.sweeps.results import as_text
from rayapp.threads import in_background

_SECONDS_BETWEEN_UPLOADS = 1
_SECONDS_TO_CLOSE = 60

TimedStep = tuple[float, StepDone | Scored]


def require_clients(tracking: Tracking) -> None:
    for name, settings in tracking:
        if settings:
            require_extra(name, f"tracking.{name} needs its client")


class TrackedRun:
    """One run's steps, queued for each tracker that its recipe names."""

    def __init__(self, recipe: Recipe, run: RunFolder) -> None:
        self.queues = {name: deque[TimedStep]() for name, settings in recipe.tracking if settings}
        self._arguments = recipe, run, run.tracking_id() if self.queues else ""
        self._clients: dict[str, MLflowRun | WandBRun] = {}
        self._status = ""

    def add(self, event: Event) -> None:
        if isinstance(event, StepDone | Scored):
            for steps in list(self.queues.values()):
                steps.append((time.time(), event))

    def close(self, status: str) -> None:
        self._status = self._status or status

    def upload(self, name: str) -> None:
        """Send the queued steps to one tracker. Its queue is dropped when the run ends or cannot be opened."""
        status, steps = self._status, self.queues[name]
        try:
            if name not in self._clients:
                self._clients[name] = (MLflowRun if name == "mlflow" else WandBRun)(*self._arguments)
            if steps:
                self._clients[name].log([steps.popleft() for _ in range(len(steps))])
            if status:
                self._clients.pop(name).close(status)
        finally:
            if status or name not in self._clients:
                del self.queues[name]


class Trackers:
    """Has one thread for each tracker, since their clients cannot be set up from several at once."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._closing = note, threading.Event()
        self._runs: list[TrackedRun] = []
        self._threads: dict[str, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        for tracked in self._runs:
            tracked.close("paused" if kind in (None, KeyboardInterrupt) else "failed")
        self._closing.set()
        wait(self._threads.values(), _SECONDS_TO_CLOSE)
        for name, thread in self._threads.items():
            if not thread.done():
                self._note(f"Warning: tracking.{name} is not answering, and lacks the last steps.")

    def open(self, recipe: Recipe, run: RunFolder) -> TrackedRun:
        tracked = TrackedRun(recipe, run)
        for name in tracked.queues.keys() - self._threads.keys():
            self._threads[name] = in_background(functools.partial(self._keep_uploading, name))
        self._runs.append(tracked)
        return tracked

    def _keep_uploading(self, name: str) -> None:
        closing = warned = False
        while not closing:
            closing = self._closing.wait(_SECONDS_BETWEEN_UPLOADS)
            for tracked in [one for one in self._runs if name in one.queues]:
                try:
                    tracked.upload(name)
                except Exception as error:  # Each client has errors of its own.
                    if not warned:
                        finding = f"tracking.{name} failed, and will lack steps"
                        self._note(f"Warning: {finding}. Training goes on. {brief(error)}")
                    warned = True


class MLflowRun:
    def __init__(self, recipe: Recipe, run: RunFolder, identifier: str) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        settings = recipe.tracking.mlflow
        assert settings
        uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:  # MLflow's own default, but not in a job's temporary folder.
            os.makedirs(storage.lasting("."), exist_ok=True)
            uri = f"sqlite:///{storage.lasting('mlflow.db')}"
        client = self._client = MlflowClient(uri)
        found = client.get_experiment_by_name(settings.experiment)
        experiment = found.experiment_id if found else client.create_experiment(settings.experiment)
        if earlier := client.search_runs([experiment], f"tags.`rayapp.id` = '{identifier}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
            return
        tags = {"rayapp.id": identifier, "rayapp.folder": run.uri}
        tags |= {"rayapp.sweep": run.sweep.name} if run.sweep else {}
        self._id = client.create_run(experiment, tags=tags, run_name=recipe.name).info.run_id
        params = [Param(_mlflow_name(key), as_text(value)) for key, value in _parameters(recipe).items()]
        client.log_batch(self._id, params=params)

    def log(self, steps: Sequence[TimedStep]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(name), value, round(1000 * when), done.step)
            for when, done in steps
            for name, value in scalars(done).items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, status: str) -> None:
        self._client.set_tag(self._id, "rayapp.status", status)
        theirs = "FINISHED" if status == "completed" else "FAILED" if status in UNSCORED else "KILLED"
        self._client.set_terminated(self._id, theirs)


class WandBRun:
    def __init__(self, recipe: Recipe, run: RunFolder, identifier: str) -> None:
        import wandb

        settings = recipe.tracking.wandb
        assert settings
        self._run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=recipe.name,
            group=run.sweep.name if run.sweep else None,
            config=_parameters(recipe),
            id=identifier,
            resume="allow",
            allow_val_change=True,
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR") or (run.path("logs") if storage.is_local(run.uri) else None),
            settings=wandb.Settings(console="off", silent=True, login_timeout=10, finish_timeout=30),
        )
        # W&B's own step counter cannot go back, and a run does when it resumes from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, steps: Sequence[TimedStep]) -> None:
        for _, done in steps:
            self._run.log({"step": done.step, **scalars(done)})

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status in UNSCORED))


def _parameters(recipe: Recipe) -> dict[str, Any]:
    """The recipe's keys, without `tracking`, whose URI may hold a password."""
    keys = flat_keys(recipe.model_dump(exclude={"tracking", "sweep"}))
    return {key: as_text(value) if isinstance(value, dict) else value for key, value in keys.items()}


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]|(?<=/)[./]+|/$", "_", name)[:250]
