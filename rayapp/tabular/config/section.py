"""The base class of a config's sections, and functions that read and compare sections."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from rayapp.errors import UserError
from rayapp.recipe.loading import checked

# Configs that Ludwig wrote carry these keys. They would change nothing, so they draw no warning.
_HARMLESS_KEYS = {
    *("proc_column", "vocab_size", "vocab", "idx2str", "max_len", "min_len", "reduce_input"),
    *("validation_metrics", "ludwig_version", "computed_fill_value", "input_size", "num_classes"),
}


class ConfigSection(BaseModel):
    """A section of the config. Unknown keys are kept, and never fail a run."""

    model_config = ConfigDict(
        frozen=True, extra="allow", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, content: Any) -> Any:
        """Drop keys that are null, unless null is a valid value for them."""
        if not isinstance(given := _expand_shorthand(content), dict):
            return given
        if given.get("reduce_output") in ("none", "None"):
            given = given | {"reduce_output": None}
        return {key: value for key, value in given.items() if value is not None or cls._takes_null(key)}

    @classmethod
    def _takes_null(cls, key: str) -> bool:
        field = cls.model_fields.get(key)
        return not field or field.annotation is Any or type(None) in get_args(field.annotation)


Choices = Mapping[str, type[ConfigSection]]
"""Sections by the `type` that selects them. The first is the default."""


def _expand_shorthand(content: Any) -> Any:
    """A bare word is a type, as in `encoder: rnn`."""
    return {} if content is None else {"type": content} if isinstance(content, str) else content


def mapping(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(section := _expand_shorthand(content), dict):
        raise UserError(f"{where}: should hold keys and values, not {content!r:.60}.")
    return section


def of_type(choices: Choices, content: Any, where: str) -> Any:
    """Check `content` as the section that its `type` selects."""
    section = mapping(content, where)
    name = section.get("type") or next(iter(choices))
    if not isinstance(name, str) or name not in choices:
        raise unsupported(f"{where}.type", name, choices)
    return checked(choices[name], section | {"type": name}, where)


def unsupported(where: str, value: Any, choices: Iterable[str] = ()) -> UserError:
    others = f" Choose from {', '.join(choices)}." if choices else ""
    return UserError(f"{where}: {value!r:.80} is not supported.{others}")


def ignored_keys(part: Any, path: str = "") -> Iterator[str]:
    """The paths of keys that are set but have no effect."""
    if isinstance(part, list):
        for one in part:
            yield from ignored_keys(one, f"{one.name}." if hasattr(one, "column") else path)
    elif isinstance(part, ConfigSection):
        for key in type(part).model_fields:
            yield from ignored_keys(getattr(part, key), f"{path}{key}.")
        for key, value in (part.model_extra or {}).items():
            if key not in _HARMLESS_KEYS and value not in (None, [], {}):
                yield path + key


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The path, old value and new value of each changed key that has an effect."""
    if isinstance(old, ConfigSection) and isinstance(new, ConfigSection):
        for key in type(old).model_fields:
            yield from differences(getattr(old, key), getattr(new, key, None), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            yield from differences(before, after, before.name if hasattr(before, "column") else path)
    elif old != new:
        yield path, _summary(old), _summary(new)


def _summary(value: Any) -> Any:
    """A section is shown by its name or type."""
    if isinstance(value, list):
        return list(map(_summary, value))
    return getattr(value, "name", getattr(value, "type", value))
