"""One run in MLflow or in Weights & Biases, through their own clients."""

import os
import re
from collections.abc import Sequence
from typing import Any

from rayapp import storage
from rayapp.recipe import Recipe
from rayapp.recipe.loading import flat_keys
from rayapp.runs.events import StepDone
from rayapp.runs.folder import RunFolder
from rayapp.runs.scalars import scalars
from rayapp.sweeps.folder import UNSCORED
from rayapp.sweeps.results import as_text

TimedStep = tuple[float, StepDone]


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


SERVICES: dict[str, type[MLflowRun | WandBRun]] = {"mlflow": MLflowRun, "wandb": WandBRun}


def _parameters(recipe: Recipe) -> dict[str, Any]:
    """The recipe's keys, without `tracking`, whose URI may hold a password."""
    keys = flat_keys(recipe.model_dump(exclude={"tracking", "sweep"}))
    return {key: as_text(value) if isinstance(value, dict) else value for key, value in keys.items()}


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]|(?<=/)[./]+|/$", "_", name)[:250]
