"""The routers and experts of a mixture of experts."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayapp.models.autocast import in_compute_type
from rayapp.models.metadata import layer_configs
from rayapp.models.patching import ModuleView

_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
_LOSS_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha")
_DEFAULT_LOSS_WEIGHT = 1e-3
_AUTOCAST_EXPERTS = "rayapp_grouped_mm"
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class Router(NamedTuple):
    module: torch.nn.Module
    output: int
    """The index of the output that has a score for every expert."""
    bias: Tensor | None
    """Added to the scores only for choosing the experts, as in DeepSeek-V3."""
    top_k: int


def routers(model: Any) -> list[Router]:
    """The routers that the architecture declares to transformers, or else those found by class name."""
    declared = {}
    for part in model.modules():
        recorders = (getattr(part, "_can_record_outputs", None) or {}).get("router_logits") or []
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            if isinstance(kind := getattr(recorder, "target_class", recorder), type):
                declared[kind] = getattr(recorder, "index", 0)
    found = []
    for parent in model.modules():
        for module in parent.children():
            named = not declared and re.search("Router$|MoEGate$", type(module).__name__)
            if named or type(module) in declared:
                bias = next(iter(routing_biases(parent)), None)
                stated = (getattr(one, "top_k", None) for one in (module, parent))
                top_k = next(filter(None, stated), None) or experts_per_token(model.config) or 1
                found.append(Router(module, declared.get(type(module), 0), bias, top_k))
    return found


def experts_per_token(config: Any) -> int:
    """Returns 0 if the config does not say."""
    return max(getattr(layer, "num_experts_per_tok", None) or 0 for layer in layer_configs(config))


def without_own_balancing(config: Any) -> dict[str, bool]:
    """The forward arguments that switch off transformers' own balancing loss."""
    asks = getattr(config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if asks else {}


def routing_biases(module: torch.nn.Module) -> list[Tensor]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [tensor for name, tensor in tensors if is_routing_bias(name)]


def is_routing_bias(name: str) -> bool:
    return name.rpartition(".")[2] in _BIAS_NAMES


def balancing_loss_weight(config: Any) -> float:
    given = (getattr(config.get_text_config(), key, None) for key in _LOSS_WEIGHT_KEYS)
    return next((weight for weight in given if weight is not None), _DEFAULT_LOSS_WEIGHT)


def autocast_experts(model: Any) -> None:
    """Makes the experts follow autocast, which torch's grouped matrix product ignores."""
    stacked = [module for module in model.modules() if hasattr(module, "is_transposed") and _stacks(module)]
    for experts in stacked:
        aligned = all(size % 8 == 0 for stack in _stacks(experts).values() for size in stack.shape[1:])
        if aligned and experts.config._experts_implementation in ("auto", "grouped_mm"):
            from transformers.integrations.moe import ExpertsInterface

            ExpertsInterface.register(_AUTOCAST_EXPERTS, _multiply_autocast)
            experts.config._experts_implementation = _AUTOCAST_EXPERTS


def _stacks(experts: Any) -> dict[str, Tensor]:
    return {name: getattr(experts, name) for name in _STACKS if hasattr(experts, name)}


def _multiply_autocast(experts: Any, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    rounded = in_compute_type(hidden_states, without_autocast=experts.down_proj.dtype)
    cast = ModuleView(experts, {name: stack.to(rounded.dtype) for name, stack in _stacks(experts).items()})
    output = grouped_mm_experts_forward(cast, rounded, *arguments, **options)
    return output.to(hidden_states.dtype)
