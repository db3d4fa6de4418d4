"""The steps of `export`: choose the weights, write them, load them again to compare, and add a model card."""

import shutil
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

GGUF_FILE = "model.gguf"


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
    floats = "float32" if dtype == "q8_0" else dtype
    steps, chosen = _choose(run, named.step if named else step, average, floats) if run else ([], [])
    location = run.path("model") if run else locate_model(name)
    source = Model(pretrained=location, trust_remote_code=trust_remote_code)
    one_file = format == "gguf" and target.lower().endswith(".gguf")
    if not one_file:
        storage.require_free(target, overwrite, inputs_of(name, location))
    with (
        held(run, chosen) if run else nullcontext(chosen) as checkpoints,
        _gguf_file(target, overwrite) if one_file else storage.model_folder(target, overwrite) as staged,
        _packaged(staged, format, name) as folder,
    ):
        with quick_imports():
            from rayapp.models import config, inference, side_files
        recipe = recipe_for_export(run, trust_remote_code) if run and checkpoints else None
        if format == "gguf":
            from rayapp.models.gguf_architecture import require_supported

            require_supported(config.config_of(recipe.model if recipe else source), name)
        if run and recipe:
            what = "checkpoint" if len(steps) == 1 else "average"
            progress.note(f"Exporting the {what} of {listed_steps(steps)}")
            floats, location = floats or recipe.export.dtype, str(folder)
            expected = write_checkpoints(run, recipe, checkpoints, floats, folder)
            model, gap = _load_again(folder, expected, floats, trust_remote_code)
        elif format == "gguf":
            side_files.copy_side_files(location, folder)
            model = inference.load_on_cpu(location, trust_remote_code, note=progress.note)
            dtype = _resolve_dtype(run, dtype)
        else:
            expected = _write_model(source, _resolve_dtype(run, dtype), folder, progress)
            model, gap = _load_again(folder, expected, dtype, trust_remote_code)
        if format == "gguf":
            _write_gguf(model, name, run, location, dtype, folder, staged, progress)
        else:
            progress.note(f"Loaded again, it gives the same logits, to within {gap:.1g}.")
        if run:
            ((staged if format == "gguf" else folder) / "README.md").write_text(
                _card(run, steps, format), "utf-8"
            )


def _check_options(format: str, dtype: str | None) -> None:
    if format not in ("huggingface", "gguf", "mlflow"):
        raise UserError(f"The format is huggingface, gguf or mlflow, not {format!r}.")
    if dtype == "q8_0" and format != "gguf":
        raise UserError("q8_0 is a type of --format gguf. For other loaders, see `rayapp quantize`.")
    if dtype not in (None, *(known := (*get_args(ExportType), *["q8_0"] * (format == "gguf")))):
        raise UserError(f"The dtype is one of {', '.join(known)}, not {dtype!r}.")
    if format == "mlflow":
        require_extra("mlflow", "That format needs MLflow")
    if format == "gguf":
        require_extra("gguf", "That format needs the gguf package")


@contextmanager
def _gguf_file(target: str, overwrite: bool) -> Iterator[Path]:
    """Yields a folder to fill, of which only the GGUF file is kept."""
    fs, path = storage.filesystem(target)
    if fs.isdir(path):
        raise UserError(f"{target} is a folder, and an output that ends in .gguf is a file. Choose another.")
    if storage.exists(target) and not overwrite:
        raise UserError(f"{target} exists. Choose another file, or give --overwrite.")
    if beside := Path(path).parent if storage.is_local(target) else None:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rayapp-", suffix=".partial", dir=beside) as scratch:
        (staged := Path(scratch, "export")).mkdir()
        yield staged
        if beside:
            (staged / GGUF_FILE).replace(path)
        else:
            storage.concatenate([str(staged / GGUF_FILE)], target)


@contextmanager
def _packaged(staged: Path, format: str, name: str) -> Iterator[Path]:
    """Yields the folder for the Hugging Face files. MLflow's format then wraps them into `staged`."""
    if format == "huggingface":
        yield staged
        return
    with tempfile.TemporaryDirectory(prefix=".rayapp-", dir=staged.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        yield folder
        if format == "mlflow":
            from rayapp.models.mlflow_export import save_for_mlflow

            save_for_mlflow(folder, staged, chats=not was_pretrained(name))


def _load_again(folder: Path, expected: Any, dtype: str | None, trust_remote_code: bool) -> tuple[Any, float]:
    """The written model, and how far its logits are from the expected ones."""
    from rayapp.models.inference import load_on_cpu
    from rayapp.models.logits import logits_agree, sample_logits

    model = load_on_cpu(str(folder), trust_remote_code, note=lambda _: None)
    found = sample_logits(model)
    gap = float((expected - found).abs().max())
    if not logits_agree(expected, found, half_precision=dtype not in (None, "float32")):
        raise UserError(
            f"Loaded again, the export gives logits that are off by {gap:.3g}, so it was not kept."
        )
    return model, gap


def _write_gguf(
    model: Any,
    name: str,
    run: RunFolder | None,
    location: str,
    dtype: str | None,
    folder: Path,
    staged: Path,
    progress: Progress,
) -> None:
    """`location` has the model's weights, and `folder` its other files."""
    from rayapp.models.gguf_export import stored_dtype, write_gguf
    from rayapp.models.side_files import LICENCES

    write_gguf(
        model,
        folder,
        staged / GGUF_FILE,
        name=run.name if run else Path(name).name or "model",
        dtype=dtype if dtype and dtype != "auto" else stored_dtype(model, location),
        chats=not was_pretrained(name),
        note=progress.note,
    )
    for file in {file for pattern in LICENCES for file in folder.glob(pattern)}:
        shutil.copyfile(file, staged / file.name)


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


def _card(run: RunFolder, steps: list[int], format: str) -> str:
    """The run's scores describe only its `model/`."""
    result = run.result()
    card = model_card(run, steps, scores_of(run) if result and steps == [result.model_step] else {})
    return card.replace("library_name: transformers", "library_name: gguf", 1) if format == "gguf" else card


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
