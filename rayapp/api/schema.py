"""`schema`: describe the recipe for editors."""

from typing import Any

from rayapp.recipe.json_schema import json_schema


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a recipe file, with each key's type, default and description."""
    return json_schema()
