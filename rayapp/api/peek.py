"""`rayapp.peek`."""

import sys

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.peek import Peek, read_step
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress


def peek(recipe: RecipeLike, overrides: Overrides = (), *, step: int = 1, local: bool = False) -> Peek:
    """Return the batch of a step, counted from 1, as training sees it on any number of workers."""
    checked = load_recipe(recipe, overrides)
    with storage_errors_explained(), Progress(sys.stderr) as progress:
        return read_step(checked, step, progress, local)
