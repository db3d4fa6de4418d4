"""transformers renames many weights as it loads them, and stacks or splits some. This follows it by name alone."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from rayapp.errors import UserError, first_few


class Destination(NamedTuple):
    names: list[str]
    """In the model. Empty for a stored weight that it has no use for."""
    converted: bool
    """Whether the values are rearranged on their way."""
    one_expert: bool
    """Whether they are only stacked with those of the other experts."""


def destinations(model: Any, keys: Iterable[str]) -> dict[str, Destination]:
    """Of the weights in a model's files, by their names there."""
    return _follow(model, keys, get_model_conversion_mapping(model))


def follow_names(model: Any, keys: Iterable[str]) -> None:
    """Has the model saved in the layout of these keys, as if it had been loaded from them."""
    transforms = get_model_conversion_mapping(model)
    _follow(model, keys, transforms)
    model._weight_conversions = [one for one in transforms if one.was_used()]


def _follow(model: Any, keys: Iterable[str], transforms: list[Any]) -> dict[str, Destination]:
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    by_source = {source: one for one in converters for source in one.source_patterns}
    found = {}
    for key in sorted(keys):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        names, steps = [name], []
        if pattern:
            targets, steps = by_source[pattern].target_patterns, by_source[pattern].operations
            names = [name.replace(targets[0], one) for one in targets]
        stacking = [type(one) for one in steps] in ([MergeModulelist], [MergeModulelist, Concatenate])
        found[key] = Destination([one for one in names if one in state], bool(pattern), stacking)
    return found


def require_floats(model: Any, header: dict[str, dict[str, Any]]) -> None:
    """transformers would turn quantized values into floats without their scales."""
    narrow = [key for key, one in header.items() if re.match("[IU]8|F[48]", one["dtype"])]
    weights = {name for name, one in model.named_parameters() if one.is_floating_point()}
    for key, place in destinations(model, narrow).items() if narrow else ():
        if weights.intersection(place.names):
            raise UserError(
                f"{key} is stored as {header[key]['dtype']}, and config.json names no quantization."
            )


def missing_message(location: str, model: Any, missing: Collection[str], unused: Collection[str]) -> str:
    hint = f" Its files hold other names, such as {min(unused)}." if unused else ""
    return (
        f"{location} is not a whole {type(model).__name__}: it lacks {first_few(sorted(missing), 1)}.{hint}"
    )


def shape_message(location: str, name: str, found: Iterable[int], needed: Iterable[int]) -> str:
    return f"{location} does not fit its config.json: {name} has the shape {list(found)}, and not {list(needed)}."


def unused_message(location: str, model: Any, unused: Collection[str]) -> str:
    names = first_few(sorted(unused))
    return f"Warning: {location} holds weights that {type(model).__name__} does not use: {names}."
