"""How the workers hold a model: each a whole copy (DDP), or each a slice of every weight (FSDP2)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rayapp.models.experts import routing_biases
from rayapp.models.state_dict import Weights, is_sharded, named_weights
from rayapp.runs.activity import mark_progress
from rayapp.training.forward_timer import ForwardTimer
from rayapp.training.group import WorkerGroup


class Replicated:
    """DDP, or a plain module on a single worker."""

    gathers_halved = False
    """Whether the model runs on bfloat16 copies of its weights."""

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self._root: Any = None
        # Within such a forward pass, workers wait for those of other nodes.
        self._timer = ForwardTimer(group.device, enabled=group.layout.context * group.layout.expert == 1)

    def take_block(self, block: torch.nn.Module) -> None:
        """Place one block as the model is built, so that the whole model is never in one worker's memory."""
        if not any(weight.is_meta for weight in block.parameters()):
            block.to(self.group.device)

    def take(self, objective: torch.nn.Module) -> None:
        self._take_root(objective)
        if self.group.size > 1:
            self._timer.leave_out_hooks_of(objective)
            # Looking for unused parameters also stops DDP from regrouping gradients after its first step.
            # That would change the order of the sums, and a resumed run would differ in the last bit.
            self._root = torch.nn.parallel.DistributedDataParallel(
                objective, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def _take_root(self, objective: torch.nn.Module) -> None:
        self._root = self.take_frozen(objective)
        objective.register_forward_pre_hook(lambda *_: mark_progress())  # In a validation too.

    def take_frozen(self, objective: torch.nn.Module) -> Any:
        """Move a frozen model to this worker's device. It needs no DDP wrapper."""
        return objective.to(self.group.device)

    def backward(self, batch: Any, last: bool) -> Tensor:
        """Accumulate a micro-batch's gradients and return its loss. The last one also all-reduces them."""
        with self._accumulating(last):
            with self._timer.timing():
                loss = self._root(batch)
            loss.backward()
        return loss.detach()

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self.group.size == 1 else self._root.no_sync()


class Sharded(Replicated):
    """FSDP2. Weights are all-gathered in the compute type, and gradients are reduced in float32."""

    def __init__(self, group: WorkerGroup, dtype: torch.dtype) -> None:
        super().__init__(group)
        self._dtype, self.gathers_halved = dtype, dtype != torch.float32

    def take_block(self, block: torch.nn.Module) -> None:
        self._shard(block)

    def take(self, objective: torch.nn.Module) -> None:
        self._take_root(objective)
        # An expert may get no token on one worker. torch 2.11 has no such switch.
        if self.group.size > 1 and hasattr(self._root, "set_reduce_scatter_unused_params"):
            self._root.set_reduce_scatter_unused_params(True)

    def take_frozen(self, objective: torch.nn.Module) -> Any:
        from torch.distributed import fsdp

        for module in objective.modules():  # A pretrained block's buffers were made after it was sharded.
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.group.device))
            # On a CPU, autocast leaves LayerNorm alone, and it takes no float32 input with bfloat16 weights.
            if (
                isinstance(module, torch.nn.LayerNorm)
                and self.gathers_halved
                and self.group.device.type == "cpu"
            ):
                module.register_forward_pre_hook(_input_as_weight)
        for bias in _whole_parameters(objective):
            bias.data = bias.data.to(self.group.device)
        # Adapters join blocks that are sharded already, where FSDP would not look. So the root takes them.
        objective.unsharded_adapters = torch.nn.ModuleList(
            module
            for block in objective.modules()
            if isinstance(block, fsdp.FSDPModule)
            for module in block.modules()
            if any(
                weight.requires_grad and not is_sharded(weight) for weight in module.parameters(recurse=False)
            )
        )
        self._shard(objective, reshard_after_forward=True)
        del objective.unsharded_adapters
        fsdp.register_fsdp_forward_method(objective, "with_weights")
        return objective

    def _shard(self, module: torch.nn.Module, **options: Any) -> None:
        from torch.distributed import fsdp

        # Left to autocast, the rounded copies of every block would live until the backward pass.
        # Inputs keep their type: rounding would spoil the rotary angles.
        halved = fsdp.MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        policy = halved if self.gathers_halved else fsdp.MixedPrecisionPolicy()
        whole = _whole_parameters(module)
        mesh = self.group.holdings["whole"].mesh
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole, **options)
        if self.group.size > 1:
            self._timer.leave_out_hooks_of(module)

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Gradients are reduce-scattered after every micro-batch, as they would not fit whole, but cross nodes only once.
        self._root.set_requires_all_reduce(last)
        return nullcontext()


def _whole_parameters(module: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Not sharded: routing biases, which move in steps that bfloat16 would round away and have no gradient."""
    return {bias for bias in routing_biases(module) if isinstance(bias, torch.nn.Parameter)}


def _input_as_weight(norm: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] if norm.weight is None else inputs[0].to(norm.weight.dtype)


def whole_weights(model: torch.nn.Module, group: WorkerGroup = WorkerGroup()) -> Weights:
    """Yield each weight unsharded, leaving out the frozen ones of a LoRA model. Every worker must iterate."""
    for aliases, weight in named_weights(model):
        if (
            hasattr(model, "peft_config")
            and isinstance(weight, torch.nn.Parameter)
            and not weight.requires_grad
        ):
            continue
        tensor: Any = weight.detach()
        if is_sharded(tensor):
            # The others would run ahead of the one that writes, and their collectives would time out.
            group.barrier(f"gathering/{aliases[0]}")
            tensor = tensor.full_tensor()
        yield aliases, tensor
