"""`sweep`: search for a recipe's best settings."""

from rayapp.pipeline.command import command
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.stored_recipes import read_draft
from rayapp.pipeline.sweep import SweepResult, run_sweep
from rayapp.recipe import Overrides, RecipeLike
from rayapp.sweeps.space import Space


@repairing
def sweep(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> SweepResult:
    """Search the recipe's `sweep.parameters`, or else its learning rate, resuming a sweep of the same name.

    With `local`, trials run one after another in this process and Ray is not started.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    with command() as progress:
        space = Space(read_draft(recipe, overrides, "sweep").overridden(overrides))
        return run_sweep(space, progress, local)
