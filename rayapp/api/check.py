"""`rayapp.check`."""

from rayapp.pipeline.check import DEFAULT_RECIPE, Check, check_nodes
from rayapp.pipeline.command import command
from rayapp.pipeline.stored_recipes import read_recipe
from rayapp.recipe import Overrides, RecipeLike


def check(recipe: RecipeLike | None = None, overrides: Overrides = (), *, local: bool = False) -> Check:
    """Test the software, device, storage and network of every free GPU or, without GPUs, every node.

    A recipe names the storage, and the fewest workers to wait for.
    """
    with command() as progress:
        checked = read_recipe(DEFAULT_RECIPE if recipe is None else recipe, overrides)
        return check_nodes(checked, progress, local)
