"""Describes a user's functions as tools, in the form that chat templates take."""

from collections.abc import Sequence
from typing import Any

from rayapp.errors import UserError, brief
from rayapp.recipe.functions import load_function


def tool_schemas(names: Sequence[str]) -> list[dict[str, Any]]:
    """transformers reads each function's type hints and docstring, as it does when they are passed at inference."""
    from transformers.utils import get_json_schema

    schemas = []
    for name in names:
        function = load_function(name, "tool")
        try:
            schema = get_json_schema(function)
        except Exception as error:  # It has several types of its own, and evaluates the hints.
            raise UserError(
                f"The tool {name} needs type hints, and a docstring that describes each argument under "
                f"'Args:'. {brief(error)}"
            ) from None
        schemas.append(schema | {"function": schema["function"] | {"name": name.partition(":")[2]}})
    return schemas
