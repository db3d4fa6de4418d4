"""`init`: write a first recipe for some data."""

import os

from rayapp.pipeline.init import write_first_recipe


def init(*files: str | os.PathLike[str], output: str | os.PathLike[str] = "recipe.yaml") -> str:
    """Look at a sample of the data, write a short recipe that trains on it, and return the recipe's path.

    Each of `files` is a file, folder, glob or URI. Raises UserError if `output` exists already, or if the
    data is of several kinds or of none that rayapp knows.
    """
    write_first_recipe([os.fspath(file) for file in files], os.fspath(output))
    return os.fspath(output)
