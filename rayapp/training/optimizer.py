"""AdamW for every weight, or Muon for the hidden matrices and AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rayapp.models.state_dict import local
from rayapp.recipe import Train
from rayapp.training.group import WorkerGroup
from rayapp.training.muon import Muon


class Optimizer:
    def __init__(
        self,
        module: torch.nn.Module,
        matrices: list[torch.nn.Parameter],
        train: Train,
        dtype: torch.dtype,
        group: WorkerGroup,
    ) -> None:
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in module.named_parameters() if weight.requires_grad
        }
        self._max_grad_norm, self._shards = train.max_grad_norm, group.shards
        for_muon = [weight for weight in matrices if train.optimizer == "muon" and weight.requires_grad]
        self._muon = Muon(for_muon, train.weight_decay, dtype, group)
        self._betas, self._epsilon, self._weight_decay = train.betas, train.adam_epsilon, train.weight_decay
        # Made now, not at the first step, so that a checkpoint can be loaded into it.
        self._moments = {
            weight: {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for weight in self._names
            if weight not in self._muon.state
        }

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by weight name."""
        return {
            f"{self._names[weight]}.{key}": tensor
            for states in (self._moments, self._muon.state)
            for weight, state in states.items()
            for key, tensor in state.items()
        }

    def scale_and_clip(self, scale: float) -> float:
        """Multiplies the gradients by `scale` and clips them. Returns the norm before clipping."""
        gradients = [local(weight.grad) for weight in self._names if weight.grad is not None]
        own_squares = torch.nn.utils.get_total_norm(gradients).double().square()
        norm = scale * self._shards.all_reduce_sum(own_squares).sqrt().item()
        if self._max_grad_norm and norm > self._max_grad_norm:
            scale *= self._max_grad_norm / norm
        torch._foreach_mul_(gradients, scale)
        return norm

    def own_weights_norm(self) -> float:
        """Of the trained weights, or this worker's shards of them."""
        return torch.nn.utils.get_total_norm([local(weight.detach()) for weight in self._names]).item()

    def step(self, learning_rate: float) -> None:
        reached = [weight for weight in self._moments if weight.grad is not None]
        self._adamw([weight for weight in reached if weight.ndim >= 2], learning_rate, self._weight_decay)
        self._adamw([weight for weight in reached if weight.ndim < 2], learning_rate, 0.0)
        self._muon.step(learning_rate)
        self.discard_gradients()

    def discard_gradients(self) -> None:
        for weight in self._names:
            weight.grad = None

    @torch.no_grad()
    def _adamw(self, weights: list[Any], learning_rate: float, weight_decay: float) -> None:
        """Calls the function, since torch's AdamW class imports the compiler, which takes seconds."""
        adamw(
            [local(weight) for weight in weights],
            [local(weight.grad) for weight in weights],
            exp_avgs=[local(self._moments[weight]["exp_avg"]) for weight in weights],
            exp_avg_sqs=[local(self._moments[weight]["exp_avg_sq"]) for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=[self._moments[weight]["step"] for weight in weights],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=weight_decay,
            eps=self._epsilon,
            maximize=False,
        )
