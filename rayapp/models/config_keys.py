"""Sets the keys of `model.config`, in a loaded config and in an exported config.json. Needs no torch.

transformers takes any key and ignores many. So a config is made anew from its changed content, and a key
that has no effect is refused.
"""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from rayapp.errors import UserError, brief
from rayapp.models.patching import patched
from rayapp.recipe.model import decides_weights

_ROPE_KEYS = {
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rope_local_base_freq",
    "partial_rotary_factor",
}
# The rest of RoPE's parameters belong to one kind of scaling.
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ORIGINAL = "original_max_position_embeddings"
_WITH_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")
_DECIDE_LAYER_TYPES = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}
_SET_ELSEWHERE = {
    "dtype": "train.precision and export.dtype",
    "torch_dtype": "train.precision and export.dtype",
    "attn_implementation": "model.attention",
}


def text_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys are the language model's, whether or not they are written under `text_config`."""
    nested = keys.get("text_config")
    return (
        {key: keys[key] for key in keys if key != "text_config"} | nested
        if isinstance(nested, dict)
        else keys
    )


def changed_config(config: Any, content: dict[str, Any], keys: dict[str, Any]) -> Any:
    """`content` is what `config` was made from."""
    text = config.get_text_config()
    current = text.to_dict()
    for key, value in keys.items():
        if key in _SET_ELSEWHERE:
            raise UserError(f"model.config.{key}: use {_SET_ELSEWHERE[key]} for that.")
        if decides_weights(key) and value != (stated := current.get(text.attribute_map.get(key, key))):
            raise UserError(
                f"model.config.{key} is {stated!r:.80} in the model, and cannot become {value!r:.80}: "
                "it decides the shape or the meaning of the weights."
            )
    try:
        content = with_keys(content, keys, text, _changed_rope(text, keys) if _rope_layers(text) else {})
        changed = type(config).from_dict(content | {"model_type": config.model_type})
    except Exception as error:  # Each config class checks its keys in its own way.
        raise UserError(f"model.config: with {', '.join(keys)} as given, {brief(error)}") from None
    changed.name_or_path = config.name_or_path
    require_effect(config, changed, keys, "model.config")
    return changed


def with_keys(
    content: dict[str, Any], keys: dict[str, Any], text: Any, rope: dict[str, Any]
) -> dict[str, Any]:
    """The content of a config.json with the keys set. `rope` is all of `rope_parameters` as they then are."""
    content = copy.deepcopy(content)
    own = content.get("text_config") or content
    if keys.keys() & _DECIDE_LAYER_TYPES:  # A stored list would overrule them.
        own.pop("layer_types", None)
    values = {text.attribute_map.get(key, key): value for key, value in keys.items()}
    # Unless it is written down, the original length would follow the new one.
    moves_original = "max_position_embeddings" in values and any(
        _ORIGINAL in one for one in _rope_layers(text)
    )
    if rope and (keys.keys() & _ROPE_KEYS or moves_original):
        values |= _rope_keys(rope, has_older_keys="rope_theta" in own and "rope_parameters" not in own)
    own |= copy.deepcopy(values)
    content |= {key: copy.deepcopy(value) for key, value in values.items() if key in content}
    for part in own, content:
        if part.get("rope_scaling", ()) is None:  # In some families, a null would erase `rope_parameters`.
            del part["rope_scaling"]
    return content


def require_effect(before: Any, after: Any, keys: dict[str, Any], section: str) -> None:
    """Refuses those of the changed keys that transformers would accept and ignore."""
    text = after.get_text_config()
    for key in sorted(keys.keys() & _ROPE_KEYS):
        # Any config stores a `rope_scaling` that it is given, even that of a model without RoPE.
        if not ((layers := _rope_layers(text)) and _rope_layers(before.get_text_config())):
            raise UserError(
                f"{section}.{key}: this {text.model_type} model has no rope_parameters to change."
            )
        for theta in (one.get("rope_theta", 1) for one in layers):
            if not (isinstance(theta, int | float) and theta > 0):
                raise UserError(f"{section}.{key}: rope_theta is a positive number, not {theta!r:.40}.")
    for key, parameter in _overruled(keys, text):
        others = " or ".join(sorted({"rope_theta", "rope_scaling"} - {key}))
        remedy = "Set it under model.config" if section == "model.architecture" else f"Set it in {others}"
        if parameter == _ORIGINAL and hasattr(text, _ORIGINAL):
            remedy = f"Set {section}.{_ORIGINAL}"
        name = key if key == parameter else f"{key}.{parameter}"
        raise UserError(f"{section}.{name} would be overruled by another key. {remedy}.")
    if named := sorted(keys.keys() & _ROPE_KEYS):
        for complaint in sorted(_rope_complaints(text) - _rope_complaints(before.get_text_config())):
            raise UserError(f"{section}: with {', '.join(named)} as given, transformers says: {complaint}")
    for key in filter(keys.get, ("sliding_window", "use_sliding_window")):
        kinds = getattr(text, "layer_types", None) or ["sliding"]
        if not (getattr(text, "sliding_window", None) and any("sliding" in kind for kind in kinds)):
            switches = (
                "use_sliding_window: true, sliding_window and max_window_layers, the first layer to have it"
            )
            remedy = switches if hasattr(text, "use_sliding_window") else "sliding_attention in layer_types"
            raise UserError(f"{section}.{key}: no layer would have a window. That takes {remedy}.")


def require_rest_of_rope_kept(before: Any, after: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    """`old` and `new` are two values of `model.architecture`, which transformers reads without merging."""
    was, text = before.get_text_config(), after.get_text_config()
    for key, parameter in sorted(set(_overruled(new, text)) - set(_overruled(old, was))):
        raise UserError(
            f"model.architecture: this change would discard the {parameter} in {key}. "
            "Make it under model.config, which keeps the rest of RoPE's parameters."
        )


def require_original_length_kept(before: Any, after: Any, written: object) -> None:
    """Scaling goes by the context that the weights were trained at. `written` is all that the recipe states."""
    was = before.get_text_config()
    lengths = [one[_ORIGINAL] for one in _rope_layers(was) if _ORIGINAL in one]
    lengths.append(getattr(was, "max_position_embeddings", None))
    for one in _rope_layers(after.get_text_config()):
        if one.get(_ORIGINAL, lengths[0]) not in lengths and _ORIGINAL not in repr(written):
            raise UserError(
                f"RoPE would be scaled as if the model had been trained at a context of {one[_ORIGINAL]}. "
                f"Add {_ORIGINAL}: {lengths[0]} to the scaling."
            )


def frequency_settings(config: Any) -> list[tuple[Any, ...]]:
    """Those of RoPE's parameters that change its frequencies at any length, in a model that reads them."""
    return [
        (
            one.get("rope_theta"),
            one.get("partial_rotary_factor") or 1,
            one.get("factor") if one.get("rope_type") in ("linear", "yarn", "llama3") else 1,
        )
        for one in _rope_layers(config.get_text_config())
    ]


def _overruled(keys: dict[str, Any], text: Any) -> Iterator[tuple[str, str]]:
    """Each key, and parameter of RoPE in it, whose value no layer has."""
    layers = _rope_layers(text)
    for key in sorted(keys.keys() & _ROPE_KEYS - {"rope_local_base_freq"}):
        for parameter, value in (keys[key] if isinstance(keys[key], dict) else {key: keys[key]}).items():
            # Some families rename a kind that is given as `type`.
            is_plain = parameter != "type" and not isinstance(value, dict | None)
            if is_plain and value not in (one.get(parameter) for one in layers):
                yield key, parameter


def _is_by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(one, dict) for one in rope.values())


def _rope_layers(text: Any) -> list[dict[str, Any]]:
    rope = getattr(text, "rope_parameters", None) or {}
    return list(filter(None, rope.values() if _is_by_layer_type(rope) else [rope]))


def _changed_rope(text: Any, keys: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(keys.get(key), dict | None):
            raise ValueError(f"{key} is no mapping, such as {{rope_type: yarn, factor: 4}}.")
        given |= keys.get(key, {}) if keys.get(key, {}) is not None else {"rope_type": "default"}
    given |= {key: keys[key] for key in ("rope_theta", "partial_rotary_factor") if key in keys}
    rope, length = text.rope_parameters, getattr(text, "max_position_embeddings", None)
    if not _is_by_layer_type(rope):
        return _merged_rope(rope, given, length)
    by_type = {kind: given.pop(kind, None) or {} for kind in rope}
    if "rope_local_base_freq" in keys:
        by_type["sliding_attention"] |= {"rope_theta": keys["rope_local_base_freq"]}
    if given and not rope.get("full_attention"):
        raise ValueError(f"the kind of layer is missing: rope_parameters has {' and '.join(rope)}.")
    if given:  # Layers with a window never see far, so a longer context concerns only the others.
        by_type["full_attention"] = by_type["full_attention"] | given
    return {kind: one and _merged_rope(one, by_type[kind], length) for kind, one in rope.items()}


def _merged_rope(rope: dict[str, Any], given: dict[str, Any], length: int | None) -> dict[str, Any]:
    kind = given.get("rope_type") or given.get("type") or rope["rope_type"]
    if kind != rope["rope_type"]:
        rope = {key: rope[key] for key in _UNSCALED_ROPE if key in rope}
    # transformers would take the new `max_position_embeddings` for the length that the model was trained at.
    original = {_ORIGINAL: length} if kind in _WITH_ORIGINAL_LENGTH else {}
    return original | rope | given | {"rope_type": kind}


def _rope_keys(rope: dict[str, Any], has_older_keys: bool) -> dict[str, Any]:
    """`rope_parameters`, and the same in the keys of transformers 4, which other loaders still read."""
    keys: dict[str, Any] = {"rope_parameters": rope}
    if _is_by_layer_type(rope):
        if not (has_older_keys and rope.get("full_attention")):
            return keys | {"rope_scaling": None}
        if rope.get("sliding_attention"):
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    scaled = rope["rope_type"] != "default" or "mrope_section" in rope
    return keys | {"rope_theta": rope["rope_theta"], "rope_scaling": rope if scaled else None}


def _rope_complaints(text: Any) -> set[str]:
    """What transformers only logs, such as an unknown parameter or kind of scaling."""
    complaints: set[str] = set()
    listener = SimpleNamespace(warning=complaints.add, warning_once=lambda _: None)
    with patched("transformers.modeling_rope_utils.logger", listener):
        text.validate_rope()
    return complaints
