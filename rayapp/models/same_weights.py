"""Checks that a changed config still describes the same weights, by building both models without them."""

from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.nn.modules.module import register_module_parameter_registration_hook

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import config_of
from rayapp.models.config_keys import (
    frequency_settings,
    require_effect,
    require_original_length_kept,
    require_rest_of_rope_kept,
    text_keys,
)
from rayapp.models.initialization import matrix_to_meta
from rayapp.models.kernels import without_hub_kernels
from rayapp.models.state_dict import named_weights
from rayapp.recipe import Model

_UNSET = object()


def require_same_weights(before: Model, after: Model) -> None:
    """The two differ only in `architecture` and `config`."""
    build.silence_transformers()
    changed = {section: _changed_keys(before, after, section) for section in ("architecture", "config")}
    if changed["architecture"]:
        _require_architecture_applies(before, after, changed["architecture"])
    culprits = [f"model.{section}.{key}" for section, keys in changed.items() for key in keys]
    (expected, old_frequencies), (found, frequencies) = _built(before), _built(after)
    if found == expected:
        settings = [frequency_settings(config_of(one)) for one in (before, after)]
        if frequencies and frequencies == old_frequencies and settings[0] != settings[1]:
            raise UserError(f"{' and '.join(culprits)} would change the RoPE of no layer of this model.")
        return
    for section, keys in changed.items():
        for key, value in keys.items():
            with suppress(UserError):  # It may be valid only together with another.
                alone, _ = _built(
                    before.model_copy(update={section: getattr(before, section) | {key: value}})
                )
                if alone != expected:
                    culprits, found = [f"model.{section}.{key}"], alone
    name = next(name for name in {**expected, **found} if expected.get(name) != found.get(name))
    raise UserError(
        f"{' and '.join(culprits)} cannot change, as the weights would no longer fit: "
        f"{name} is {expected.get(name, 'absent')}, and would be {found.get(name, 'absent')}."
    )


def _require_architecture_applies(before: Model, after: Model, keys: dict[str, Any]) -> None:
    old, new = (config_of(one.model_copy(update={"config": {}})) for one in (before, after))
    require_effect(old, new, keys, "model.architecture")
    require_rest_of_rope_kept(old, new, before.architecture or {}, after.architecture or {})
    whole = config_of(after)
    require_effect(new, whole, keys, "model.architecture")
    for key, value in text_keys(after.config).items():
        if key in keys and not isinstance(value, dict) and value != keys[key]:
            raise UserError(f"model.architecture.{key} would be overruled by model.config.{key}. Set that.")
    require_original_length_kept(config_of(before), whole, (after.architecture, after.config))


def _changed_keys(before: Model, after: Model, section: str) -> dict[str, Any]:
    old, new = (getattr(one, section) or {} for one in (before, after))
    return {key: new.get(key) for key in {**old, **new} if old.get(key, _UNSET) != new.get(key, _UNSET)}


def _built(settings: Model) -> tuple[dict[str, str], list[Any]]:
    """A description of each stored tensor, and RoPE's frequencies.

    A stored buffer's values count, since loading would bring the old ones back.
    """
    config = without_hub_kernels(config_of(settings))  # The driver may have no GPU.
    with register_module_parameter_registration_hook(matrix_to_meta), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build.create(config, settings, "cpu")
    described: dict[str, str] = {}
    for names, tensor in named_weights(model):
        text = f"of shape {list(tensor.shape)}" + " and tied" * (len(names) > 1)
        if not (isinstance(tensor, torch.nn.Parameter) or tensor.is_meta):
            text += f" with values of checksum {xxhash.xxh32_hexdigest(tensor.double().numpy().tobytes())}"
        described |= dict.fromkeys(names, text)
    buffers = model.named_buffers()
    return described, [one.tolist() for name, one in buffers if name.endswith("inv_freq") and not one.is_meta]
