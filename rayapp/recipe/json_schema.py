"""The recipe as JSON Schema, for editors."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from rayapp.recipe.languages import Study
from rayapp.recipe.schema import Recipe
from rayapp.recipe.section import Paths, Section


class RecipeFile(Recipe, title="rayapp recipe"):
    """What to train, on which data, and where."""

    inherit: Paths | None = None
    """Other recipes, relative to this one, whose keys it takes over. Later files and its own keys win."""
    study: Study | None = None
    """The models that `rayapp languages study` trains. No other command accepts it."""


class _AsLoaded(GenerateJsonSchema):
    """Describes what the loader accepts, which is more than the keys' types say."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        for key, docstring in _docstrings(schema["cls"]):
            section["properties"][key]["description"] = docstring
        section.pop("required", None)  # An inherited file or an override may give the key.
        # Null is a heading with nothing under it.
        return section | {"type": ["object", "null"], "additionalProperties": False}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # As in `name: 2026`.

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        is_section = isinstance(schema.get("default"), Section)  # Its keys have their own defaults.
        return self.generate_inner(schema["schema"]) if is_section else super().default_schema(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _docstrings(section: type) -> Iterator[tuple[str, str]]:
    """Each key with the docstring under it. Python keeps none of those, so they are read from the source."""
    for cls in reversed(section.__mro__[: section.__mro__.index(Section)]):
        definition: Any = ast.parse(inspect.getsource(cls)).body[0]
        for pair in itertools.pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield key, " ".join(text.split())


def json_schema() -> dict[str, Any]:
    schema = RecipeFile.model_json_schema(schema_generator=_AsLoaded)
    return {"$schema": _AsLoaded.schema_dialect, **schema, "type": "object"}
