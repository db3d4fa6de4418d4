"""`generate --input`: complete every prompt of some files, on all devices."""

import os
from typing import Any

from rayapp.errors import UserError
from rayapp.pipeline import generate_files as pipeline
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, listed
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.generation import SOURCE_KEYS, Generation
from rayapp.recipe.loading import load_section
from rayapp.recipe.section import unknown_key
from rayapp.recipe.source import Source
from rayapp.runs.generated import Generated


def generate_files(
    model: PathLike,
    input: Paths,
    output: PathLike,
    *,
    workers: int | str = "auto",
    accelerator: str = "auto",
    overwrite: bool = False,
    local: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> Generated:
    """Write the records of `input` to `output`, each with its `completions`. The same call resumes.

    `options` are the keys in docs/generation.md, such as `n=8` or `rewards={"own": {"function": "my:judge"}}`.
    """
    known = [*SOURCE_KEYS, *Generation.model_fields.keys() - {"source"}]
    for key in options.keys() - known:
        raise UserError(unknown_key(key, known))
    reading = {key: options.pop(key) for key in SOURCE_KEYS if key in options}
    source = load_section(Source, {"path": listed(input), "documents": "line"} | reading)
    settings = load_section(Generation, options | {"source": source.model_dump(exclude_unset=True)})
    cluster = load_section(Cluster, {"workers": workers, "accelerator": accelerator})
    with command() as progress:
        return pipeline.generate_files(
            os.fspath(model),
            settings,
            os.fspath(output),
            cluster,
            overwrite,
            local,
            trust_remote_code,
            progress,
        )
