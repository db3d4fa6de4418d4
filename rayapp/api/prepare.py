"""`rayapp.prepare`."""

from rayapp.pipeline import prepare as pipeline
from rayapp.pipeline.command import command
from rayapp.pipeline.stored_recipes import read_recipe
from rayapp.recipe import Overrides, RecipeLike


def prepare(
    recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False
) -> dict[str, pipeline.PreparedSource]:
    """Tokenize whatever has no shard yet, and count what each source holds."""
    with command() as progress:
        return pipeline.prepare(read_recipe(recipe, overrides), local, progress)
