"""The steps of `export`: choose the weights, write them, load them again to compare, and add a model card."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from rayapp import storage
from rayapp.data.adapter_folders import base_of
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.models.metadata import stored_config
from rayapp.pipeline.checkpoint_models import again_if_pruned, held, write_checkpoints
from rayapp.pipeline.locating import recipe_for_export
from rayapp.pipeline.quantize import inputs_of
from rayapp.pipeline.stages import scores_of
from rayapp.recipe import Model
from rayapp.recipe.extras import require_extra
from rayapp.recipe.outputs import ExportType
from rayapp.reporting.card import listed_steps, model_card
from rayapp.reporting.progress import Progress
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunFolder
from rayapp.runs.model_names import (
    Step,
    find_run,
    locate_model,
    no_checkpoint,
    require_run,
    saved_step,
    split_step,
    was_pretrained,
)


@again_if_pruned
def export_model(
    name: str,
    target: str,
    step: int | None,
    average: Sequence[int] | None,
    format: str,
    dtype: str | None,
    overwrite: bool,
    trust_remote_code: bool,
    progress: Progress,
) -> None:
    _check_options(format, dtype)
    named = split_step(name)
    if (choices := sum(one is not None for one in (named, step, average))) > 1:
        raise UserError("Choose the weights in one way: RUN@STEP, --step or --average.")
    run = require_run(name) if choices else find_run(name)
    steps, chosen = _choose(run, named.step if named else step, average, dtype) if run else ([], [])
    location = run.path("model") if run else locate_model(name)
    storage.require_free(target, overwrite, inputs_of(name, location))
    with (
        held(run, chosen) if run else nullcontext(chosen) as checkpoints,
        storage.model_folder(target, overwrite) as staged,
        _packaged(staged, format, name) as folder,
    ):
        with quick_imports():
            from rayapp.models.inference import load_on_cpu
            from rayapp.models.logits import logits_agree, sample_logits
        if run and checkpoints:
            what = "checkpoint" if len(steps) == 1 else "average"
            progress.note(f"Exporting the {what} of {listed_steps(steps)}")
            recipe = recipe_for_export(run, trust_remote_code)
            dtype = dtype or recipe.export.dtype
            expected = write_checkpoints(run, recipe, checkpoints, dtype, folder)
        else:
            source = Model(pretrained=location, trust_remote_code=trust_remote_code)
            expected = _write_model(source, _resolve_dtype(run, dtype), folder, progress)
        found = sample_logits(load_on_cpu(str(folder), trust_remote_code, note=lambda _: None))
        gap = float((expected - found).abs().max())
        if not logits_agree(expected, found, half_precision=dtype not in (None, "float32")):
            raise UserError(
                f"Loaded again, the export gives logits that are off by {gap:.3g}, so it was not kept."
            )
        progress.note(f"Loaded again, it gives the same logits, to within {gap:.1g}.")
        if run:
            (folder / "README.md").write_text(_card(run, steps), "utf-8")


def _check_options(format: str, dtype: str | None) -> None:
    if format not in ("huggingface", "mlflow"):
        raise UserError(f"The format is huggingface or mlflow, not {format!r}.")
    if dtype not in (None, *get_args(ExportType)):
        raise UserError(f"The dtype is one of {', '.join(get_args(ExportType))}, not {dtype!r}.")
    if format == "mlflow":
        require_extra("mlflow", "That format needs MLflow")


@contextmanager
def _packaged(staged: Path, format: str, name: str) -> Iterator[Path]:
    """Yields the folder for the Hugging Face files. MLflow's format then wraps them into `staged`."""
    if format == "huggingface":
        yield staged
        return
    from rayapp.models.mlflow_export import save_for_mlflow

    with tempfile.TemporaryDirectory(prefix=".rayapp-", dir=staged.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        yield folder
        save_for_mlflow(folder, staged, chats=not was_pretrained(name))


def _choose(
    run: RunFolder, step: Step | None, average: Sequence[int] | None, dtype: str | None
) -> tuple[list[int], list[Checkpoint]]:
    """The steps and their checkpoints. There are no checkpoints if the run's `model/` is to be exported."""
    if average is not None:
        checkpoints = _to_average(run, average)
        return [one.step for one in checkpoints], checkpoints
    saved = saved_step(run, step)
    rounded = run.frozen().recipe.export.dtype != "float32"
    from_checkpoint = not saved.is_exported or (dtype and (rounded or dtype == "auto"))
    return [saved.step], [saved.checkpoint] if saved.checkpoint and from_checkpoint else []


def _to_average(run: RunFolder, steps: Sequence[int]) -> list[Checkpoint]:
    steps = list(steps) if isinstance(steps, Iterable) and not isinstance(steps, str) else []
    if not steps or not all(isinstance(step, Integral) for step in steps):
        raise UserError("To average, list the steps of some checkpoints, as in [40, 50, 60].")
    if len(set(steps)) < len(steps):
        raise UserError(
            f"Step {max(steps, key=steps.count)} is named twice. Each step of an average counts once."
        )
    saved = {one.step: one for one in reversed(run.checkpoints().complete())}
    if missing := [step for step in steps if step not in saved]:
        raise no_checkpoint(run, missing[0])
    return sorted(saved[step] for step in steps)


def _card(run: RunFolder, steps: list[int]) -> str:
    """The run's scores describe only its `model/`."""
    result = run.result()
    return model_card(run, steps, scores_of(run) if result and steps == [result.model_step] else {})


def _resolve_dtype(run: RunFolder | None, dtype: str | None) -> str | None:
    """For a run's model, `auto` means the dtype of the model that the run started from."""
    if not (run and dtype == "auto" and (base := recipe_for_export(run, False).model.pretrained)):
        return dtype
    config = stored_config(base)
    return config.get("dtype") or config.get("torch_dtype") or dtype


def _write_model(source: Model, dtype: str | None, folder: Path, progress: Progress) -> Any:
    """Writes a stored model, and returns its sample logits."""
    from rayapp.models import config, export, inference, logits, side_files

    location = str(source.pretrained)
    if dtype and config.is_quantized(config.from_pretrained(source)):
        raise UserError(f"{location} is quantized, so its weights take no other dtype.")
    model = inference.load_on_cpu(location, source.trust_remote_code, note=progress.note)
    if dtype or base_of(location):
        export.write_loaded(model, source, dtype or "float32", folder)
    else:
        side_files.copy_model(location, folder)
    return logits.sample_logits(model)
