"""The optional packages that some keys and options need."""

import importlib.util

from rayapp.errors import UserError
from rayapp.recipe.schema import Recipe


def require_extra(package: str, need: str) -> None:
    """The extra has the package's name. `need` begins the error message."""
    if not importlib.util.find_spec(package):
        raise UserError(f"{need}: install rayapp with its [{package.replace('_', '-')}] extra.")


def require_extras(recipe: Recipe) -> None:
    if recipe.model.quantization:
        require_extra("bitsandbytes", "model.quantization needs bitsandbytes")
    if recipe.train.optimizer == "adamw8bit":
        require_extra("bitsandbytes", "train.optimizer=adamw8bit needs bitsandbytes")
    if recipe.train.precision == "float8":
        require_extra("torchao", "train.precision=float8 needs torchao")
