"""The `export` and `tracking` sections: what a run writes besides its checkpoints and metrics."""

from typing import Annotated, Literal

from rayapp.recipe.section import Section, Text, switchable

ExportType = Literal["float32", "bfloat16", "float16", "auto"]


class Export(Section):
    dtype: ExportType = "float32"
    """The type of the weights in the run's `model/`. `auto` is that of the pretrained model."""


class MLflow(Section):
    uri: Text | None = None
    """The tracking URI. Default: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working folder."""
    experiment: Text = "rayapp"
    """The experiment that holds the run."""


class WandB(Section):
    project: Text = "rayapp"
    """The project that holds the run."""
    entity: Text | None = None
    """The user or team that owns the project. Default: the account's own."""


class Tracking(Section):
    mlflow: Annotated[MLflow | None, switchable(MLflow)] = None
    """Log to MLflow. `true` takes the defaults."""
    wandb: Annotated[WandB | None, switchable(WandB)] = None
    """Log to Weights & Biases. `true` takes the defaults."""
