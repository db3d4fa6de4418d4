"""`scaling`: size a large run from a ladder of small ones."""

from rayapp.pipeline.command import command
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.scaling import ScalingResult, run_scaling
from rayapp.pipeline.stored_recipes import read_draft
from rayapp.recipe import Overrides, RecipeLike


@repairing
def scaling(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> ScalingResult:
    """Train or resume a ladder of sizes and lengths, fit scaling laws, and write the recipe for a budget.

    With `local`, trials run one after another in this process and Ray is not started.
    Raises UserError for a mistake or a fit that would mislead, and Stopped after Ctrl-C or SIGTERM.
    """
    with command() as progress:
        return run_scaling(read_draft(recipe, overrides, "sweep").overridden(overrides), progress, local)
