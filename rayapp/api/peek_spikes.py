"""`rayapp.peek_spikes`."""

import sys

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.peek import PeekedSpike, read_spikes
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress


def peek_spikes(
    run: RecipeLike, overrides: Overrides = (), *, count: int = 3, local: bool = False
) -> list[PeekedSpike]:
    """Return the batches of the steps whose loss or gradient norm stands out most, worst first."""
    checked = load_recipe(run, overrides)
    with storage_errors_explained(), Progress(sys.stderr) as progress:
        return read_spikes(checked, count, progress, local)
