"""`quantize`: write a copy of a model with int8 weights."""

import os
from collections.abc import Sequence
from dataclasses import replace

from rayapp import storage
from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, evaluate, examine, listed
from rayapp.pipeline.quantize import Quantized, inputs_of, write_int8
from rayapp.recipe import Model
from rayapp.recipe.evaluation import Perplexity, Quantize
from rayapp.recipe.loading import load_section
from rayapp.recipe.schema import Cluster
from rayapp.runs.folder import locate_model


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
    """Stores the attention and MLP projections as int8, except those that `skip` names.

    It works in this process. Only the perplexity of `text` is measured on Ray, unless `local`.
    """
    name, texts, settings = os.fspath(model), listed(text), load_section(Quantize, {"skip": skip})
    with command() as progress:
        folder, location = storage.lasting(os.fspath(output)), locate_model(name)
        source = Model(pretrained=location, trust_remote_code=trust_remote_code)
        storage.require_free(folder, overwrite, [*inputs_of(name, location), *texts])
        if not texts:
            return write_int8(source, settings, folder, overwrite, progress)
        original = examine(name, trust_remote_code)
        task = PerplexityTask(load_section(Perplexity, {"path": texts}), [original])
        result = write_int8(source, settings, folder, overwrite, progress)
        models = [original, replace(original, name=os.fspath(output), location=folder)]
        return replace(result, perplexity=evaluate(models, task, Cluster(), local, progress))
