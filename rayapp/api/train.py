"""`rayapp.train`."""

from rayapp.pipeline import train as pipeline
from rayapp.pipeline.command import command
from rayapp.pipeline.stored_recipes import read_recipe
from rayapp.recipe import Overrides, RecipeLike
from rayapp.runs.results import RunResult


def train(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> RunResult:
    """Train a recipe to its end, resuming the run of the same name if there is one.

    `recipe` is a YAML file, a run's folder or a mapping. `overrides` are "key.path=value" strings, or a
    mapping from key paths to values. With `local`, one worker runs in this process, without Ray.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    with command() as progress:
        return pipeline.train(read_recipe(recipe, overrides, "train"), local, progress)
