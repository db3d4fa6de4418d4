"""`rayapp.peek`."""

import sys

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.peek import Peek, read_step
from rayapp.pipeline.scratch import scratch_scope
from rayapp.pipeline.stored_recipes import read_recipe
from rayapp.recipe import Overrides, RecipeLike
from rayapp.reporting.progress import Progress


def peek(recipe: RecipeLike, overrides: Overrides = (), *, step: int = 1, local: bool = False) -> Peek:
    """Return the batch of a step, counted from 1, as training sees it on any number of workers."""
    with storage_errors_explained(), scratch_scope(), Progress(sys.stderr) as progress:
        return read_step(read_recipe(recipe, overrides), step, progress, local)
