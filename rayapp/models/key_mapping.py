"""Maps the keys in a model's files to its parameter names, as transformers does, without reading weights."""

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


class KeyTarget(NamedTuple):
    names: list[str]
    """The names in the model. Empty if it does not use the stored weight."""
    converted: bool
    """Whether loading splits, joins or transposes the values."""
    one_expert: bool
    """Whether loading only stacks them with those of the other experts."""


def save_in_layout_of(model: Any, keys: Iterable[str]) -> None:
    """Makes the model save in the layout of these keys, as if it had been loaded from them."""
    transforms = get_model_conversion_mapping(model)
    map_keys(model, keys, transforms)
    model._weight_conversions = [one for one in transforms if one.was_used()]


def map_keys(model: Any, keys: Iterable[str], transforms: Any = None) -> dict[str, KeyTarget]:
    """Where each stored key is loaded to."""
    transforms = transforms or get_model_conversion_mapping(model)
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
        found[key] = KeyTarget([one for one in names if one in state], bool(pattern), stacking)
    return found


def require_floats(model: Any, header: dict[str, dict[str, Any]]) -> None:
    """transformers would turn quantized values into floats without their scales."""
    narrow = [key for key, one in header.items() if re.match("[IU]8|F[48]", one["dtype"])]
    weights = {name for name, one in model.named_parameters() if one.is_floating_point()}
    for key, place in map_keys(model, narrow).items() if narrow else ():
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
