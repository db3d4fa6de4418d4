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
    """In place of any earlier one, whose modules would hide those of the same name here."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path[:] = [*(one for one in sys.path if one not in _searched), folder]
        _searched[:] = [folder]


def load_object(name: str, role: str) -> Any:
    """From the working folder or from what is installed."""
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
    """For an error that was caught around a call of the user's function: its type, and the last line in that file."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return type(error).__name__ + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")
