"""`rayapp.peek_spikes`."""

import sys

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.peek import PeekedSpike, read_spikes
from rayapp.pipeline.scratch import scratch_scope
from rayapp.pipeline.stored_recipes import read_recipe
from rayapp.recipe import Overrides, RecipeLike
from rayapp.reporting.progress import Progress


def peek_spikes(
    run: RecipeLike, overrides: Overrides = (), *, count: int = 3, local: bool = False
) -> list[PeekedSpike]:
    """Return the batches of the steps whose loss or gradient norm stands out most, worst first."""
    with storage_errors_explained(), scratch_scope(), Progress(sys.stderr) as progress:
        return read_spikes(read_recipe(run, overrides), count, progress, local)
