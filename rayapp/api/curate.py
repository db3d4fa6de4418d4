"""`rayapp.curate`."""

import os

from rayapp.pipeline import curate as pipeline
from rayapp.pipeline.command import command
from rayapp.pipeline.stored_recipes import read_draft
from rayapp.recipe import Overrides, RecipeLike


def curate(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str],
    format: str = "jsonl",
    overwrite: bool = False,
    local: bool = False,
) -> dict[str, pipeline.CuratedSource]:
    """Write each source's records to `output`, under kept/SOURCE and, with a `reason`, dropped/SOURCE."""
    with command() as progress:
        checked = pipeline.without_model(read_draft(recipe, overrides).overridden(overrides))
        return pipeline.curate(checked, os.fspath(output), format, overwrite, local, progress)
