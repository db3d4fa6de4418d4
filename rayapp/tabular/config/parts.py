"""What all parts of a declarative config have in common."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rayapp.errors import UserError
from rayapp.recipe.loading import checked

Size = Annotated[int, Field(ge=1, le=1 << 16)]
Layers = Annotated[int, Field(ge=0, le=256)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["relu", "leakyRelu", "elu", "gelu", "silu", "tanh", "sigmoid"] | None

# Real configs carry these, and they would change nothing.
_LEFTOVERS = {
    *("proc_column", "vocab_size", "vocab", "idx2str", "max_len", "min_len", "reduce_input"),
    *("validation_metrics", "ludwig_version", "computed_fill_value", "input_size", "num_classes"),
}


class Part(BaseModel):
    """Unknown keys are kept, and never fail a run."""

    model_config = ConfigDict(
        frozen=True, extra="allow", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, content: Any) -> Any:
        """Except where null has a meaning of its own."""
        if not isinstance(given := as_section(content), dict):
            return given
        if given.get("reduce_output") in ("none", "None"):
            given = given | {"reduce_output": None}
        return {key: value for key, value in given.items() if value is not None or cls._takes_null(key)}

    @classmethod
    def _takes_null(cls, key: str) -> bool:
        field = cls.model_fields.get(key)
        return not field or field.annotation is Any or type(None) in get_args(field.annotation)


def as_section(content: Any) -> Any:
    """A bare word is a type, as in `encoder: rnn`."""
    return {} if content is None else {"type": content} if isinstance(content, str) else content


def mapping(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(section := as_section(content), dict):
        raise UserError(f"{where}: should hold keys and values, not {content!r:.60}.")
    return section


def of_type(choices: Mapping[str, type[Part]], content: Any, where: str) -> Any:
    """The part that its `type` names. The first choice is the default."""
    section = mapping(content, where)
    name = section.get("type") or next(iter(choices))
    if not isinstance(name, str) or name not in choices:
        raise unsupported(f"{where}.type", name, choices)
    return checked(choices[name], section | {"type": name}, where)


def unsupported(where: str, value: Any, choices: Any = ()) -> UserError:
    others = f" Choose from {', '.join(choices)}." if choices else ""
    return UserError(f"{where}: {value!r:.80} is not supported.{others}")


def ignored_keys(part: Any, path: str = "") -> Iterator[str]:
    """Those that are set and have no effect."""
    if isinstance(part, list):
        for one in part:
            yield from ignored_keys(one, f"{one.name}." if hasattr(one, "column") else path)
    elif isinstance(part, Part):
        for key in type(part).model_fields:
            yield from ignored_keys(getattr(part, key), f"{path}{key}.")
        extra = part.model_extra or {}
        yield from (path + key for key in extra if key not in _LEFTOVERS and extra[key] not in (None, [], {}))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Key, old value and new value, of the keys that have an effect."""
    if isinstance(old, Part) and isinstance(new, Part):
        for key in type(old).model_fields:
            yield from differences(getattr(old, key), getattr(new, key, None), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            yield from differences(before, after, before.name if hasattr(before, "column") else path)
    elif old != new:
        yield path, _in_short(old), _in_short(new)


def _in_short(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_in_short, value))
    return getattr(value, "name", getattr(value, "type", value))
