"""Users' code that a recipe names as `module:attribute`."""

import importlib
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from rayapp.errors import UserError, brief
from rayapp.recipe.section import suggestion

CODE_NAME = r"\w+(\.\w+)*:\w+"

_searched: list[str] = []
_imported: dict[str, tuple[object, str]] = {}
"""Each module's import spec, and the hash of its file at that import."""


def search_working_folder() -> None:
    """Put the working folder on `sys.path`. An earlier one is removed, as it would hide modules of the same name."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path[:] = [*(one for one in sys.path if one not in _searched), folder]
        _searched[:] = [folder]


def load_object(name: str, role: str) -> Any:
    """Import `module:attribute` from the working folder or from what is installed."""
    module_name, _, attribute = name.partition(":")
    search_working_folder()
    failed = f"Cannot import the {role} {name} from {os.getcwd()}"
    try:
        module = importlib.import_module(module_name)
    except UserError as error:  # From one of rayapp's decorators.
        raise UserError(f"{module_name}: {error}") from None
    except (Exception, SystemExit) as error:  # Importing runs the user's code.
        advice = ""
        if isinstance(error, ModuleNotFoundError) and error.name == module_name:
            beside = [file.stem for file in Path().glob("*.py")]
            advice = (
                " Leave out '.py'." if module_name.endswith(".py") else suggestion(module_name, beside, 0.7)
            )
        raise UserError(f"{failed}: {type(error).__name__}: {brief(error).rstrip('.')}.{advice}") from None
    if hasattr(module, attribute):
        return getattr(module, attribute)
    local = Path(f"{module_name}.py")
    if local.exists() and local.resolve() != Path(getattr(module, "__file__", None) or "").resolve():
        raise UserError(f"{failed}: an installed module of that name hides {local}. Rename your file.")
    raise UserError(
        f"{failed}: {module_name} has no {attribute!r}.{suggestion(attribute, vars(module), 0.7)}"
    )


def source_digest(name: str) -> str:
    """A hash of the file of `module:attribute`, as it was when this process imported it."""
    module = sys.modules[name.partition(":")[0]]
    file = Path(getattr(module, "__file__", None) or "")
    now = xxhash.xxh3_64_hexdigest(file.read_bytes()) if file.is_file() else ""
    if _imported.get(module.__name__, (module, ""))[0] is not module.__spec__:  # It is new, or was reloaded.
        _imported[module.__name__] = module.__spec__, now
    if (digest := _imported[module.__name__][1]) != now:
        logging.getLogger("rayapp").warning(
            f"Warning: {file} has changed since it was imported, and the old code runs. Reload it, or restart Python."
        )
    return digest


def load_function(name: str, role: str = "reward") -> Callable[..., Any]:
    if not callable(function := load_object(name, role)):
        raise UserError(f"The {role} {name} is not a function.")
    return function


def raised_where(error: BaseException) -> str:
    """Name the type of an error that a user's function raised, and the last line that ran in its file."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return type(error).__name__ + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")


def require_arguments(function: Any, *names: str) -> None:
    """Refuse to decorate what rayapp could not call with these arguments."""
    with suppress(TypeError):
        inspect.signature(function).bind(*names)
        if not isinstance(function, type):
            return
    name = getattr(function, "__name__", function)
    raise UserError(f"{name} should be a function of ({', '.join(names)}), even if it has no settings.")
