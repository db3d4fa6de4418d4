"""`export`: write a checkpoint or a model as a folder to take elsewhere."""

import os
from collections.abc import Sequence

from rayapp import storage
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike
from rayapp.pipeline.export import export_model


def export(
    run: PathLike,
    output: PathLike,
    *,
    step: int | None = None,
    average: Sequence[int] | None = None,
    format: str = "huggingface",
    dtype: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Exports a run, `RUN@STEP`, `RUN@best`, a model's folder or a hub model, and returns the output's path.

    Without a `step`, it takes a finished run's model, or else its newest checkpoint. `average` lists the
    steps of checkpoints to average. Without a `dtype`, a model stays as it is stored, and a checkpoint follows
    its recipe. The `format` is huggingface, mlflow, or gguf, which also takes the dtype q8_0 and an output
    that is a .gguf file.
    """
    target = storage.lasting(os.fspath(output))
    with command() as progress:
        export_model(
            os.fspath(run), target, step, average, format, dtype, overwrite, trust_remote_code, progress
        )
    return target
