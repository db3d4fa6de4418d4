"""The base class of a recipe's sections, and the types of key that several of them use."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from rayapp.recipe.hints import hint, look_up

Text = Annotated[str, Field(min_length=1)]
PlainString = Annotated[
    str, WithJsonSchema({"type": "string"})
]  # Editors are told that `Text` may be a number.
Paths = Annotated[
    list[Text],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, Text | list[Text]),
]
Beta = Annotated[float, Field(ge=0, lt=1)]
NULL_IS_EMPTY = BeforeValidator(lambda mapping: {} if mapping is None else mapping, dict | None)


def unknown_key(key: str, known: Iterable[str], section: str = "", value: Any = None) -> str:
    """The message for a key that is not one of the `known` keys of a `section`."""
    known, (*parents, name) = list(known), look_up(key)[0].split(".")
    if section and parents and parents[-1] != section and name in known:  # Such as `max_steps` under `sweep`.
        return f"unknown key {key!r}. Did you mean {name!r}?"
    # A misspelt heading has keys of ours under it, which need no hint.
    heading = suggestion(key, known, cutoff=0.75) if isinstance(value, dict) and not name else ""
    return f"unknown key {key!r}.{heading or hint({key: value}) or suggestion(key, known)}"


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def matching(pattern: str, expected: str) -> AfterValidator:
    """Checks text against a regular expression. `expected` begins the error message."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{expected}, not {text!r:.80}.")
        return text

    return AfterValidator(check)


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


def switchable(section: type[BaseModel]) -> BeforeValidator:
    """For an optional section: `true` turns it on with its defaults, and `false` turns it off."""
    return BeforeValidator(
        lambda value: {} if value is True else None if value is False else value, section | bool | None
    )


def names_or_pattern(names: Iterable[str], pattern: str) -> WithJsonSchema:
    """Tells editors what a validator accepts: one of `names`, or text that matches `pattern`."""
    return WithJsonSchema({"anyOf": [{"enum": list(names)}, {"type": "string", "pattern": pattern}]})


class Section(BaseModel):
    # json_schema.py reads the keys' docstrings. `use_attribute_docstrings` would slow every import by half.
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, content: Any) -> Any:
        if content is None:  # A heading with nothing under it.
            return {}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in content if isinstance(content, dict) else ():
            if key not in known:
                raise ValueError(unknown_key(str(key), known, cls.__name__.lower(), content[key]))
        return content

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if conflict := next(self._conflicts(), None):
            raise ValueError(conflict)
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yield a message for each way in which the keys contradict each other. The first is reported."""
        yield from ()

    def _changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` whose value is not the default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def _exactly_one_of(self, *keys: str) -> Iterator[str]:
        if len(self._changed(keys)) != 1:
            yield f"give exactly one of {', '.join(keys)}."


class Settings(Section):
    """The base class for the recipe keys of a user's own code. Each field is a key, with its type and default."""
