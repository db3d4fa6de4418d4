"""Expert parallelism: each worker of a group holds some of a layer's experts, and tokens travel to them and back.

N: tokens, K: experts for each token, H: hidden width, E: experts, S: pairs of a token and an expert, R: those received.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from rayapp.models.autocast import in_compute_type
from rayapp.models.patching import ModuleView
from rayapp.models.state_dict import is_sharded
from rayapp.objectives.collectives import ProcessGroup


class ExpertDispatcher:
    """Replaces the forward pass of a module of experts, and that of any LoRA wrappers around it."""

    def __init__(self, module: Any, experts: ProcessGroup, tensor: ProcessGroup) -> None:
        self._group, self._tensor, self._adapters = experts, tensor, []
        module.forward = self
        while hasattr(module, "base_layer"):
            self._adapters.append(module)
            module = module.base_layer
        self._module = module

    # How many tokens each worker gets depends on their values.
    @torch.compiler.disable
    def __call__(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        """Tensor workers have the same tokens, so each sends a share of them."""
        given, tensor = (*arguments, *named.values()), self._tensor
        if tensor.size == 1:
            return self._weighted_outputs(*given).to(given[0].dtype)
        count = len(given[0])
        own = (tensor.own_part(pad(one, (0, 0, 0, -count % tensor.size)), 0) for one in given)
        return tensor.all_gather(self._weighted_outputs(*own), 0)[:count].to(given[0].dtype)

    def _weighted_outputs(self, hidden_NH: Tensor, chosen_NK: Tensor, weights_NK: Tensor) -> Tensor:
        group, hidden_NH = self._group, in_compute_type(hidden_NH)
        if group.size == 1:
            return self._run(hidden_NH, chosen_NK, weights_NK)
        chosen_S, count = chosen_NK.flatten(), self._module.num_experts
        order_S = chosen_S.argsort(stable=True)
        sent_E = chosen_S.new_zeros(count).scatter_add_(0, chosen_S, torch.ones_like(chosen_S))
        received_E = group.all_to_all(sent_E)
        sent, received = split_sizes(sent_E, received_E, group.size, len(chosen_S))
        tokens_RH = group.all_to_all(hidden_NH.index_select(0, order_S // chosen_NK.shape[1]), sent, received)

        own_E = torch.arange(count, device=chosen_S.device) % (count // group.size)
        own_R = own_E.repeat_interleave(received_E, output_size=len(tokens_RH))
        # One more token, so that a worker that got none still has a gradient to send back.
        tokens_RH, own_R1 = pad(tokens_RH, (0, 0, 0, 1)), pad(own_R, (0, 1))[:, None]
        outputs_RH = self._run(tokens_RH, own_R1, weights_NK.new_ones(own_R1.shape))[:-1]

        outputs_SH = group.all_to_all(outputs_RH, received, sent).index_select(0, order_S.argsort())
        return (outputs_SH.unflatten(0, chosen_NK.shape) * weights_NK[..., None]).sum(1).to(hidden_NH.dtype)

    def _run(self, *arguments: Tensor) -> Tensor:
        # An adapter is added to the whole stack, and that sum would be kept for the backward pass.
        run = functools.partial(checkpoint, self._own, use_reentrant=False) if self._adapters else self._own
        return run(*arguments)

    def _own(self, *arguments: Tensor) -> Tensor:
        return type(self._module).forward(_own_experts(self._module, self._adapters, self._group), *arguments)


def split_sizes(sent_E: Tensor, received_E: Tensor, workers: int, pairs: int) -> list[list[int]]:
    """How many of its `pairs` this worker sends to each, and how many it receives. A trace assumes an even load."""
    return torch.stack([sent_E, received_E]).view(2, workers, -1).sum(2).tolist()


def _own_experts(module: Any, adapters: list[Any], group: ProcessGroup) -> ModuleView:
    """A view of the module that has only this worker's experts, with their adapters added."""
    weights = module.named_parameters(recurse=False)
    own = {name: weight.to_local() if is_sharded(weight) else weight for name, weight in weights}
    for adapter in adapters:
        *factors, scale = adapter.get_delta_factors(*adapter.active_adapters)
        left, right = (group.own_part(one, 0) for one in factors)
        own[adapter.parameter_name] = own[adapter.parameter_name].baddbmm(left, right, alpha=scale)
    return ModuleView(module, own | {"num_experts": module.num_experts // group.size})
