"""The steps of `export`: choose the weights, write them, load them again to compare, and add a model card."""

import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from rayapp import storage
from rayapp.data.adapter_folders import base_of
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.models.metadata import stored_config
from rayapp.pipeline.inputs import with_located_model
from rayapp.pipeline.quantize import inputs_of
from rayapp.pipeline.stages import scores_of
from rayapp.recipe import Model
from rayapp.recipe.outputs import ExportType
from rayapp.reporting.card import model_card
from rayapp.reporting.progress import Progress
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import RunFolder
from rayapp.runs.model_names import find_run, locate_model, was_pretrained


def export_model(
    name: str,
    target: str,
    step: int | None,
    format: str,
    dtype: str | None,
    overwrite: bool,
    trust_remote_code: bool,
    progress: Progress,
) -> None:
    _check_options(format, dtype)
    run = find_run(name)
    if step is not None and not run:
        raise UserError(f"{name} is no run, so it has no checkpoints to choose a step from.")
    checkpoint = _choose_checkpoint(run, step, dtype) if run else None
    location = run.path("model") if run else locate_model(name)
    storage.require_free(target, overwrite, inputs_of(name, location))
    with quick_imports():
        from rayapp.models.inference import load_on_cpu
        from rayapp.models.logits import logits_agree, sample_logits
    with storage.model_folder(target, overwrite) as staged, _packaged(staged, format, location) as folder:
        if run and checkpoint:
            progress.note(f"Exporting the checkpoint of step {checkpoint.step:,}")
            dtype = dtype or run.frozen().recipe.export.dtype
            expected = _write_checkpoint(run, checkpoint, dtype, trust_remote_code, folder)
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
            (folder / "README.md").write_text(_card(run, checkpoint), "utf-8")


def _check_options(format: str, dtype: str | None) -> None:
    if format not in ("huggingface", "mlflow"):
        raise UserError(f"The format is huggingface or mlflow, not {format!r}.")
    if dtype not in (None, *get_args(ExportType)):
        raise UserError(f"The dtype is one of {', '.join(get_args(ExportType))}, not {dtype!r}.")
    if format == "mlflow" and not importlib.util.find_spec("mlflow"):
        raise UserError("That format needs MLflow: install rayapp with its [mlflow] extra.")


@contextmanager
def _packaged(staged: Path, format: str, location: str) -> Iterator[Path]:
    """Yields the folder for the Hugging Face files. MLflow's format then wraps them into `staged`."""
    if format == "huggingface":
        yield staged
        return
    from rayapp.models.mlflow_export import save_for_mlflow

    with tempfile.TemporaryDirectory(prefix=".rayapp-", dir=staged.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        yield folder
        save_for_mlflow(folder, staged, chats=not was_pretrained(location))


def _choose_checkpoint(run: RunFolder, step: int | None, dtype: str | None) -> Checkpoint | None:
    """Returns None if the run's finished `model/` is to be exported."""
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


def _card(run: RunFolder, checkpoint: Checkpoint | None) -> str:
    """The run's results and scores describe only its last step."""
    result = run.result()
    if result and (not checkpoint or checkpoint.step == result.steps):
        return model_card(run, result.steps, result, scores_of(run))
    return model_card(run, checkpoint.step if checkpoint else 0, None, {})


def _resolve_dtype(run: RunFolder | None, dtype: str | None) -> str | None:
    """For a run's model, `auto` means the dtype of the model that the run started from."""
    if not (run and dtype == "auto" and (base := run.frozen().recipe.model.pretrained)):
        return dtype
    config = stored_config(locate_model(base))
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


def _write_checkpoint(
    run: RunFolder, checkpoint: Checkpoint, dtype: str, trust_remote_code: bool, folder: Path
) -> Any:
    """Writes a checkpoint's model, and returns its sample logits from before any adapter is merged."""
    from rayapp.models.export import export_trained
    from rayapp.models.logits import sample_logits
    from rayapp.training.parallel import whole_weights
    from rayapp.training.restoring import model_at

    recipe, corpus = run.frozen()
    # Only the caller can trust remote code. The stored recipe's setting is ignored.
    settings = recipe.model.model_copy(update={"trust_remote_code": trust_remote_code})
    recipe = with_located_model(recipe.model_copy(update={"model": settings}))
    model = model_at(checkpoint, recipe, corpus.tokenizer)
    expected = sample_logits(model)
    weights, tokenizer = whole_weights(model), corpus.tokenizer
    export_trained(model, weights, recipe.model, tokenizer, run.tokens_folder, str(folder), dtype=dtype)
    return expected
