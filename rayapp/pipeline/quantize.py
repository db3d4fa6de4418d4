"""Checks that a model can be quantized, and writes its copy in 8 or 4 bits."""

from dataclasses import dataclass, replace
from typing import Any

from rayapp import storage
from rayapp.data.adapter_folders import bases_of
from rayapp.errors import UserError
from rayapp.evaluation.calibration_rows import calibration_rows
from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.evaluation.task import ModelInfo
from rayapp.imports import quick_imports
from rayapp.pipeline.evaluating import evaluate, examine
from rayapp.pipeline.locating import resolve_model
from rayapp.recipe import Model
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import Perplexity, Quantize
from rayapp.recipe.loading import load_section
from rayapp.reporting.progress import Progress
from rayapp.runs.model_names import folders_needed_by
from rayapp.runs.results import Scores


@dataclass(frozen=True)
class Quantized:
    folder: str
    size_before: int
    size_after: int
    """The bytes of the weight files, before and after."""
    layers: int
    layers_size_16_bit: int
    layers_size: int
    perplexity: list[Scores]
    """The original's scores and the copy's, if text was given."""


def quantize_model(
    name: str,
    output: str,
    options: dict[str, Any],
    texts: list[str],
    overwrite: bool,
    local: bool,
    trust_remote_code: bool,
    progress: Progress,
) -> Quantized:
    settings, folder = load_section(Quantize, options), storage.lasting(output)
    location = resolve_model(name, trust_remote_code, progress.note)
    source = Model(pretrained=location, trust_remote_code=trust_remote_code)
    storage.require_free(folder, overwrite, [*inputs_of(name, location), *texts, *settings.calibration])
    if not texts:
        return write_int8(source, settings, folder, overwrite, progress)
    original = examine(name, trust_remote_code)
    task = PerplexityTask(load_section(Perplexity, {"path": texts}), [original])
    result = write_int8(source, settings, folder, overwrite, progress)
    models = [original, replace(original, name=output, location=folder)]
    return replace(result, perplexity=evaluate(models, task, Cluster(), local, progress))


def inputs_of(name: str, location: str) -> list[str]:
    """The folders that an output may not replace."""
    folders = [location, *folders_needed_by(name)]
    return [*folders, *(base for one in filter(storage.exists, folders) for base in bases_of(one))]


def write_int8(
    source: Model, settings: Quantize, folder: str, overwrite: bool, progress: Progress
) -> Quantized:
    with quick_imports():
        from rayapp.models import build, config, export, quantizing, side_files
    build.silence_transformers()
    location, model_config = str(source.pretrained), config.from_pretrained(source)
    if config.is_quantized(model_config):
        raise UserError(f"{location} is quantized already.")
    if not config.is_reward_model(model_config):
        config.require_generative(model_config, location)
    meta_model = build.create(model_config, source, "meta")
    plain = export.merged_folder(location, source.trust_remote_code, progress.note)
    merged = source.model_copy(update={"pretrained": plain})
    conversion = quantizing.Int8Converter(merged, meta_model, settings, progress.note)
    if settings.calibration:
        context = config.context_length(model_config)[1]
        rows = calibration_rows(
            settings, ModelInfo(location, plain, plain, source.trust_remote_code, context)
        )
        progress.note(f"Calibrating on {sum(map(len, rows)):,} tokens")
        conversion.calibrate(rows)
    with storage.model_folder(folder, overwrite) as staged:
        side_files.copy_side_files(plain, staged)
        progress.begin("layer", len(conversion.chosen))
        weights, sizes = zip(*conversion.write(staged, progress.advance), strict=True)
        progress.end()
        before = sum(file.stat().st_size for file in conversion.files)
        after = sum(file.stat().st_size for file in staged.glob("*.safetensors"))
    return Quantized(folder, before, after, len(sizes), 2 * sum(weights), sum(sizes), [])
