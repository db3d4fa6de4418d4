"""The typed recipe, and how it is read from YAML and overrides."""

from rayapp.recipe.loading import Draft, Overrides, RecipeLike, dump_recipe, load_recipe
from rayapp.recipe.schema import Data, Model, Recipe, Train, TrainedTokenizer
from rayapp.recipe.source import Source

__all__ = [
    "Data",
    "Draft",
    "Model",
    "Overrides",
    "Recipe",
    "RecipeLike",
    "Source",
    "Train",
    "TrainedTokenizer",
    "dump_recipe",
    "load_recipe",
]
