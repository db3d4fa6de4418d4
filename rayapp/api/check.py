"""`rayapp.check`."""

from rayapp.pipeline.check import DEFAULT_RECIPE, Check, check_nodes
from rayapp.pipeline.command import command
from rayapp.recipe import Overrides, RecipeLike, load_recipe


def check(recipe: RecipeLike | None = None, overrides: Overrides = (), *, local: bool = False) -> Check:
    """Test the software, device, storage and network of every free GPU or, without GPUs, every node.

    A recipe names the storage, and the fewest workers to wait for.
    """
    checked = load_recipe(DEFAULT_RECIPE if recipe is None else recipe, overrides)
    with command() as progress:
        return check_nodes(checked, progress, local)
