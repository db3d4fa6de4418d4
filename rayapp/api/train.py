"""`rayapp.train`."""

from rayapp.pipeline import train as pipeline
from rayapp.pipeline.command import command
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.runs.results import RunResult


def train(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> RunResult:
    """Train a recipe to its end, resuming the run of the same name if there is one.

    `recipe` is a YAML file or a mapping. `overrides` are "key.path=value" strings, or a mapping from
    key paths to values. With `local`, one worker runs in this process and Ray is not started.
    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    with command() as progress:
        return pipeline.train(load_recipe(recipe, overrides), local, progress)
