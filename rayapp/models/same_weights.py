"""Checks that a changed config still describes the same weights, by building both models without them."""

from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.nn.modules.module import register_module_parameter_registration_hook

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.config import config_of
from rayapp.models.config_keys import require_effect
from rayapp.models.initialization import matrix_to_meta
from rayapp.models.kernels import without_hub_kernels
from rayapp.models.state_dict import named_weights
from rayapp.recipe import Model

_UNSET = object()


def require_same_weights(before: Model, after: Model) -> None:
    """The two differ only in `architecture` and `config`."""
    build.silence_transformers()
    changed = {section: _changed_keys(before, after, section) for section in ("architecture", "config")}
    require_effect(config_of(before), config_of(after), changed["architecture"], "model.architecture")
    expected = _weights(before)
    if (found := _weights(after)) == expected:
        return
    culprits = [f"model.{section}.{key}" for section, keys in changed.items() for key in keys]
    for section, keys in changed.items():
        for key, value in keys.items():
            with suppress(UserError):  # It may be valid only together with another.
                alone = _weights(before.model_copy(update={section: getattr(before, section) | {key: value}}))
                if alone != expected:
                    culprits, found = [f"model.{section}.{key}"], alone
    name = next(name for name in {**expected, **found} if expected.get(name) != found.get(name))
    raise UserError(
        f"{' and '.join(culprits)} cannot change, as the weights would no longer fit: "
        f"{name} is {expected.get(name, 'absent')}, and would be {found.get(name, 'absent')}."
    )


def _changed_keys(before: Model, after: Model, section: str) -> dict[str, Any]:
    old, new = (getattr(one, section) or {} for one in (before, after))
    return {key: new.get(key) for key in {**old, **new} if old.get(key, _UNSET) != new.get(key, _UNSET)}


def _weights(settings: Model) -> dict[str, str]:
    """Describes each stored tensor. A buffer's values count, since loading would bring the old ones back."""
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
    return described
