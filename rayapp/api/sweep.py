"""`sweep`: search for a recipe's best settings."""

from rayapp.pipeline.command import command
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.sweep import SweepResult, run_sweep
from rayapp.recipe import Draft, Overrides, RecipeLike
from rayapp.sweeps.space import Space


@repairing
def sweep(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> SweepResult:
    """Search the recipe's `sweep.parameters`, or else its learning rate, resuming a sweep of the same name.

    With `local`, trials run one after another in this process and Ray is not started.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    space = Space(Draft.read(recipe).overridden(overrides))
    with command() as progress:
        return run_sweep(space, progress, local)
