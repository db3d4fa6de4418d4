"""A function that a recipe names."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from rayapp.errors import UserError, brief

_searched: list[str] = []


def search_working_folder() -> None:
    """In place of any earlier one, whose modules would hide those of the same name here."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path[:] = [*(one for one in sys.path if one not in _searched), folder]
        _searched[:] = [folder]


def load_function(name: str, role: str = "reward") -> Callable[..., Any]:
    """`module:function`, from the working folder or from what is installed."""
    module, _, attribute = name.partition(":")
    search_working_folder()
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # Importing runs the user's code.
        raise UserError(f"Cannot import the {role} {name} from {os.getcwd()}: {brief(error)}") from None
    if not callable(function):
        raise UserError(f"The {role} {name} is not a function.")
    return function
