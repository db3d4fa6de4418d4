"""What all sections of a recipe have in common."""

import difflib
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

Text = Annotated[str, Field(min_length=1)]
Paths = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def unknown_key(key: str, known: Iterable[str]) -> str:
    return f"unknown key {key!r}.{suggestion(key, known)}"


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def count_or(word: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value != word and not (type(value) is int and value > 0):
            raise ValueError(f"must be {word!r} or a whole number above 0, not {value!r}.")
        return value

    return BeforeValidator(check)


def switch_or(word: str) -> WrapValidator:
    def check(value: Any, parse: Callable[[Any], Any]) -> Any:
        try:
            return parse(value)
        except ValidationError:
            raise ValueError(f"must be true, false or {word!r}, not {value!r}.") from None

    return WrapValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, content: Any) -> Any:
        if content is None:  # A heading with nothing under it.
            return {}
        for key in content if isinstance(content, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_key(str(key), cls.model_fields))
        return content


class Settings(Section):
    """The base class for the recipe keys of a user's own code. Each field is a key, with its type and default."""
