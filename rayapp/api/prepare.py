"""`rayapp.prepare`."""

from rayapp.pipeline import prepare as pipeline
from rayapp.pipeline.command import command
from rayapp.recipe import Overrides, RecipeLike, load_recipe


def prepare(
    recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False
) -> dict[str, pipeline.PreparedSource]:
    """Tokenize whatever has no shard yet, and count what each source holds."""
    with command() as progress:
        return pipeline.prepare(load_recipe(recipe, overrides), local, progress)
