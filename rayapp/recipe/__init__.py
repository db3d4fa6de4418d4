"""The typed recipe, and how it is read from YAML and overrides."""

# ruff: noqa: F401 (it only re-exports)
from rayapp.recipe.data import Data
from rayapp.recipe.loading import Draft, Overrides, RecipeLike, dump_recipe, load_recipe
from rayapp.recipe.model import Model, TrainedTokenizer
from rayapp.recipe.schema import Recipe
from rayapp.recipe.source import Source
from rayapp.recipe.train import Train
