"""AdamW for every weight, or Muon for the hidden matrices and AdamW for the rest."""

import torch
from torch import Tensor

from rayapp.recipe import Train
from rayapp.training.group import Group
from rayapp.training.muon import Muon
from rayapp.training.parallel import local


class Optimizer:
    def __init__(
        self,
        module: torch.nn.Module,
        matrices: list[torch.nn.Parameter],
        train: Train,
        dtype: torch.dtype,
        group: Group,
    ) -> None:
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in module.named_parameters() if weight.requires_grad
        }
        self._max_grad_norm, self._shards = train.max_grad_norm, group.shards
        for_muon = [weight for weight in matrices if train.optimizer == "muon" and weight.requires_grad]
        self._muon = Muon(for_muon, train.weight_decay, dtype, group)
        rest = [weight for weight in self._names if weight not in self._muon.state]
        decayed = {
            "params": [weight for weight in rest if weight.ndim >= 2],
            "weight_decay": train.weight_decay,
        }
        gains_and_biases = {"params": [weight for weight in rest if weight.ndim < 2], "weight_decay": 0.0}
        self._adamw = torch.optim.AdamW([decayed, gains_and_biases], betas=train.betas, fused=True)
        for weight in rest:  # Made now, not at the first step, so that a checkpoint can be loaded into it.
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by weight name."""
        return {
            f"{self._names[weight]}.{key}": tensor
            for states in (self._adamw.state, self._muon.state)
            for weight, state in states.items()
            for key, tensor in state.items()
        }

    def scale_and_clip(self, scale: float) -> float:
        """Multiplies the gradients by `scale` and clips them, in one pass. Returns the norm before clipping."""
        gradients = [local(weight.grad) for weight in self._names if weight.grad is not None]
        own_squares = torch.nn.utils.get_total_norm(gradients).double().square()
        norm = scale * self._shards.add_up(own_squares).sqrt().item()
        if self._max_grad_norm and norm > self._max_grad_norm:
            scale *= self._max_grad_norm / norm
        torch._foreach_mul_(gradients, scale)
        return norm

    def step(self, learning_rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        self._muon.step(learning_rate)
        for weight in self._names:
            weight.grad = None
