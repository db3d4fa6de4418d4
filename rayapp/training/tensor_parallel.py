"""Tensor parallelism (Shoeybi et al., 2019): each worker of a group holds some rows or columns of a linear layer."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from rayapp.models.linear import LinearForward
from rayapp.objectives.collectives import ProcessGroup
from rayapp.training.parallel_plan import Style


def divide_weight(module: torch.nn.Module, name: str, dim: int, mesh: DeviceMesh) -> None:
    """Keeps this worker's part, as a DTensor. Every worker has the same whole, so nothing is sent."""
    from torch.distributed.tensor import Shard, distribute_tensor

    weight = module.get_parameter(name)
    own = distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
    module.register_parameter(name, torch.nn.Parameter(own, weight.requires_grad))


def divide_layer(layer: Any, style: Style, mesh: DeviceMesh, group: ProcessGroup) -> None:
    """The bias is small, and stays whole."""
    divide_weight(layer, "weight", style.dim, mesh)
    LinearForward.of(layer).select = functools.partial(_own_weights, style.dim, group, True)


def connect_layer(layer: Any, style: Style, group: ProcessGroup) -> None:
    """Adds the collectives around a divided layer, or around its LoRA wrapper, whose adapter stays whole."""
    for factor in getattr(layer, "lora_A" if style.dim else "lora_B", {}).values():
        LinearForward.of(factor).select = functools.partial(_own_weights, style.dim, group, False)
    if style.dim and style.whole_activations:
        layer.register_forward_pre_hook(lambda _, inputs: group.own_part(inputs[0], -1))
    if style.dim:
        layer.register_forward_hook(lambda _, inputs, output: group.summed(output))
    elif style.whole_activations:
        layer.register_forward_hook(lambda _, inputs, output: group.all_gather(output, -1))


def _own_weights(
    dim: int, group: ProcessGroup, divided: bool, weight: Any, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    own = weight.to_local() if divided else group.own_part(weight, dim)
    if bias is None:
        return own, None
    # The outputs of a row-wise layer are summed, so one worker adds the bias.
    return own, bias * (group.rank == 0) if dim else group.own_part(bias, 0)
