"""Users' code that a recipe names as `module:attribute`."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rayapp.errors import UserError, brief

CODE_NAME = r"\w+(\.\w+)*:\w+"

_searched: list[str] = []


def search_working_folder() -> None:
    """Put the working folder on `sys.path`. An earlier one is removed, as it would hide modules of the same name."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path[:] = [*(one for one in sys.path if one not in _searched), folder]
        _searched[:] = [folder]


def load_object(name: str, role: str) -> Any:
    """Import `module:attribute` from the working folder or from what is installed."""
    module, _, attribute = name.partition(":")
    search_working_folder()
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # Importing runs the user's code.
        raise UserError(f"Cannot import the {role} {name} from {os.getcwd()}: {brief(error)}") from None


def load_function(name: str, role: str = "reward") -> Callable[..., Any]:
    if not callable(function := load_object(name, role)):
        raise UserError(f"The {role} {name} is not a function.")
    return function


def raised_where(error: Exception) -> str:
    """Name the type of an error that a user's function raised, and the last line that ran in its file."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return type(error).__name__ + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")
