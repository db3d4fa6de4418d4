"""`export`: a checkpoint or a model as a folder to take elsewhere."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, get_args

from rayapp import storage
from rayapp.data.adapter_folders import base_of
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.models.access import stored_config
from rayapp.pipeline.evaluating import PathLike
from rayapp.pipeline.inputs import storage_faults_explained, with_located_model
from rayapp.pipeline.quantize import inputs_of
from rayapp.pipeline.stages import scores_of
from rayapp.recipe import Model
from rayapp.recipe.schema import ExportType
from rayapp.reporting.card import model_card
from rayapp.reporting.progress import Progress
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunFolder, find_run, locate_model, was_pretrained

_FORMATS = ("huggingface", "mlflow")


def export(
    run: PathLike,
    output: PathLike,
    *,
    step: int | None = None,
    format: str = "huggingface",
    dtype: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Returns the output's path. `run` may also be a model's folder or a hub name.

    Without a `step`, it is a finished run's model, or else its newest checkpoint. Without a `dtype`,
    a model stays as it is stored, and a checkpoint follows its recipe.
    """
    name, target = os.fspath(run), storage.lasting(os.fspath(output))
    if format not in _FORMATS:
        raise UserError(f"The format is huggingface or mlflow, not {format!r}.")
    if dtype not in (None, *get_args(ExportType)):
        raise UserError(f"The dtype is one of {', '.join(get_args(ExportType))}, not {dtype!r}.")
    if format == "mlflow" and not importlib.util.find_spec("mlflow"):
        raise UserError("That format needs MLflow: install rayapp with its [mlflow] extra.")
    with storage_faults_explained(), Progress(sys.stdout) as progress:
        found = find_run(name)
        if step is not None and not found:
            raise UserError(f"{name} is no run, so it has no checkpoints to choose a step from.")
        checkpoint = _checkpoint(found, step, dtype) if found else None
        location = found.path("model") if found else locate_model(name)
        storage.require_free(target, overwrite, inputs_of(name, location))
        with storage.model_folder(target, overwrite) as staged:
            if format == "huggingface":
                _write_checked(found, checkpoint, location, dtype, trust_remote_code, staged, progress)
            else:
                with tempfile.TemporaryDirectory(prefix=".rayapp-", dir=staged.parent) as folder:
                    plain = Path(folder, "model")
                    plain.mkdir()
                    _write_checked(found, checkpoint, location, dtype, trust_remote_code, plain, progress)
                    from rayapp.models.packaging import save_for_mlflow

                    save_for_mlflow(plain, staged, chats=not was_pretrained(location))
    return target


def _checkpoint(run: RunFolder, step: int | None, dtype: str | None) -> Checkpoint | None:
    """None stands for the model that the run has exported."""
    result, saved = run.result(), run.checkpoints()
    if result and step in (None, result.steps) and run.has_intact_model():
        rounded = run.frozen().recipe.export.dtype != "float32"
        return saved.at(result.steps) if dtype and (rounded or dtype == "auto") else None
    if checkpoint := saved.newest() if step is None else saved.at(step):
        return checkpoint
    if not (steps := saved.steps()):
        raise UserError(f"{run.uri} has no checkpoint.")
    raise UserError(
        f"{run.uri} has no checkpoint of step {step}, only of {', '.join(map(str, steps[-20:]))}."
    )


def _write_checked(
    run: RunFolder | None,
    checkpoint: Checkpoint | None,
    location: str,
    dtype: str | None,
    trust_remote_code: bool,
    folder: Path,
    progress: Progress,
) -> None:
    with quick_imports():
        from rayapp.models.checking import require_same_logits, sample_logits
        from rayapp.models.inference import load_on_cpu
    if run and checkpoint:
        progress.note(f"Exporting the checkpoint of step {checkpoint.step:,}")
        dtype = dtype or run.frozen().recipe.export.dtype
        expected = _write_checkpoint(run, checkpoint, dtype, trust_remote_code, folder)
    else:
        source = Model(pretrained=location, trust_remote_code=trust_remote_code)
        expected = _write_model(source, _type_of_base(run, dtype), folder, progress)
    found = sample_logits(load_on_cpu(str(folder), trust_remote_code, note=lambda _: None))
    gap = require_same_logits(expected, found, halved=dtype not in (None, "float32"))
    progress.note(f"Loaded again, it gives the same logits, to within {gap:.1g}.")
    if run:
        result = run.result()
        result = None if checkpoint and not (result and result.steps == checkpoint.step) else result
        step = checkpoint.step if checkpoint else result.steps if result else 0
        card = model_card(run, step, result, scores_of(run) if result else {})
        (folder / "README.md").write_text(card, "utf-8")


def _type_of_base(run: RunFolder | None, dtype: str | None) -> str | None:
    """For a run's model, `auto` means the type that the run started from."""
    if not (run and dtype == "auto" and (base := run.frozen().recipe.model.pretrained)):
        return dtype
    config = stored_config(locate_model(base))
    return config.get("dtype") or config.get("torch_dtype") or dtype


def _write_model(source: Model, dtype: str | None, folder: Path, progress: Progress) -> Any:
    """Returns its logits."""
    from rayapp.models.checking import sample_logits
    from rayapp.models.companions import copy_model
    from rayapp.models.config import from_pretrained, is_quantized
    from rayapp.models.export import write_loaded
    from rayapp.models.inference import load_on_cpu

    location = str(source.pretrained)
    if dtype and is_quantized(from_pretrained(source)):
        raise UserError(f"{location} is quantized, so its weights take no other dtype.")
    model = load_on_cpu(location, source.trust_remote_code, note=progress.note)
    if dtype or base_of(location):
        write_loaded(model, source, dtype or "float32", folder)
    else:
        copy_model(location, folder)
    return sample_logits(model)


def _write_checkpoint(
    run: RunFolder, checkpoint: Checkpoint, dtype: str, trust_remote_code: bool, folder: Path
) -> Any:
    """Returns its logits, with any adapter not yet merged."""
    from rayapp.models.checking import sample_logits
    from rayapp.models.export import export_trained
    from rayapp.training.parallel import whole_weights
    from rayapp.training.restoring import model_at

    recipe, corpus = run.frozen()
    # What a run's folder says of trust is not the word of whoever opens it.
    settings = recipe.model.model_copy(update={"trust_remote_code": trust_remote_code})
    recipe = with_located_model(recipe.model_copy(update={"model": settings}))
    model = model_at(checkpoint, recipe, corpus.tokenizer)
    expected = sample_logits(model)
    export_trained(
        model,
        whole_weights(model),
        recipe.model,
        corpus.tokenizer,
        run.tokens_folder,
        str(folder),
        dtype=dtype,
    )
    return expected
