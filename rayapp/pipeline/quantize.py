"""`quantize`: a copy of a model with int8 weights."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rayapp import storage
from rayapp.data.adapter_folders import bases_of
from rayapp.errors import UserError
from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.imports import quick_imports
from rayapp.pipeline.evaluating import PathLike, Paths, Scores, evaluate, examine, listed
from rayapp.pipeline.inputs import storage_faults_explained
from rayapp.recipe import Model
from rayapp.recipe.evaluation import Perplexity, Quantize
from rayapp.recipe.loading import load_section
from rayapp.recipe.schema import Cluster
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import folders_needed_by, locate_model


@dataclass(frozen=True)
class Quantized:
    folder: str
    size_before: int
    size_after: int
    """Both in bytes, of the files of weights."""
    layers: int
    layers_size_16_bit: int
    layers_size: int
    perplexity: list[Scores]
    """Before and after, if text was given."""


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    skip: Sequence[str] = (),
    text: Paths = (),
    overwrite: bool = False,
    local: bool = False,
    trust_remote_code: bool = False,
) -> Quantized:
    """Stores the projections of attention and MLP as int8, but for those that `skip` names.

    It works in this process. Only the perplexity of `text` is measured on Ray, unless `local`.
    """
    name, folder = os.fspath(model), storage.lasting(os.fspath(output))
    settings = load_section(Quantize, {"skip": skip})
    with storage_faults_explained(), Progress(sys.stdout) as progress:
        source = Model(pretrained=locate_model(name), trust_remote_code=trust_remote_code)
        storage.require_free(folder, overwrite, [*inputs_of(name, str(source.pretrained)), *listed(text)])
        if not listed(text):
            return write_int8(source, settings, folder, overwrite, progress)
        before = examine(name, trust_remote_code)
        task = PerplexityTask(load_section(Perplexity, {"path": listed(text)}), [before])
        result = write_int8(source, settings, folder, overwrite, progress)
        subjects = [before, replace(before, name=os.fspath(output), location=folder)]
        return replace(result, perplexity=evaluate(subjects, task, Cluster(), local, progress))


def inputs_of(name: str, location: str) -> list[str]:
    """The folders that an output may not replace."""
    folders = [location, *folders_needed_by(name)]
    return [*folders, *(base for one in filter(storage.exists, folders) for base in bases_of(one))]


def write_int8(
    source: Model, settings: Quantize, folder: str, overwrite: bool, progress: Progress
) -> Quantized:
    with quick_imports():
        from rayapp.models import build, companions, config, export, quantizing
    build.silence_transformers()
    location, described = str(source.pretrained), config.from_pretrained(source)
    if config.is_quantized(described):
        raise UserError(f"{location} is quantized already.")
    if not config.is_reward_model(described):
        config.require_writer(described, location)
    outline = build.create(described, source, "meta")
    plain = export.without_adapter(location, source.trust_remote_code, progress.note)
    conversion = quantizing.Conversion(
        source.model_copy(update={"pretrained": plain}), outline, settings.skip, progress.note
    )
    with storage.model_folder(folder, overwrite) as staged:
        companions.copy_companions(plain, staged)
        progress.begin("layer", len(conversion.chosen))
        sizes = conversion.write(staged, progress.advance)
        progress.end()
        before, after = (
            sum(one.stat().st_size for one in some)
            for some in (conversion.files, staged.glob("*.safetensors"))
        )
    return Quantized(folder, before, after, sizes.layers, 2 * sizes.layer_weights, sizes.layer_bytes, [])
