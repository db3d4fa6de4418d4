"""AdamW for every weight, or Muon for the hidden matrices and AdamW for the rest."""

from collections import defaultdict

import torch
from torch import Tensor

from rayapp.models.state_dict import local
from rayapp.recipe import Train
from rayapp.training.adamw import AdamW, AdamW8bit
from rayapp.training.group import WorkerGroup
from rayapp.training.muon import Muon


def eight_bit_weights(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Vectors are small, and the embeddings of rare tokens diverge in 8 bits, so both keep float32 moments."""
    tables = {one.weight for one in module.modules() if isinstance(one, torch.nn.Embedding)}
    return [one for one in module.parameters() if one.requires_grad and one.ndim > 1 and one not in tables]


class Optimizer:
    def __init__(
        self,
        module: torch.nn.Module,
        matrices: list[torch.nn.Parameter],
        train: Train,
        dtype: torch.dtype,
        group: WorkerGroup,
        offload: bool = False,
    ) -> None:
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in module.named_parameters() if weight.requires_grad
        }
        self._max_grad_norm, self._group, others = train.max_grad_norm, group, []
        self._updaters: list[AdamW | Muon] = []
        if train.optimizer == "muon":
            others = [weight for weight in matrices if weight.requires_grad]
            self._updaters.append(Muon(others, train.weight_decay, dtype, group, offload))
        elif train.optimizer == "adamw8bit":
            others = eight_bit_weights(module)
            self._updaters.append(AdamW8bit(others, train, offload, group.device))
        taken = set(others)
        self._updaters.insert(0, AdamW([one for one in self._names if one not in taken], train, offload))

    def state(self, blank: bool = False) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves and fills, by name. Call `loaded` with them afterwards.

        With `blank`, those that would have to be computed are zeros, for their shapes or to be filled.
        """
        return {
            self._name(weight, key): tensor
            for updater in self._updaters
            for weight, state in updater.state(blank).items()
            for key, tensor in state.items()
        }

    def loaded(self, state: dict[str, Tensor]) -> None:
        for updater in self._updaters:
            if isinstance(updater, AdamW8bit):
                updater.loaded(lambda weight, key: state[self._name(weight, key)])

    def _name(self, weight: Tensor, key: str) -> str:
        return f"optimizer.{self._names[weight]}.{key}"

    def scale_and_clip(self, scale: float) -> float:
        """Multiplies the gradients by `scale` and clips them. Returns the norm before clipping."""
        by_kind = defaultdict(list)
        for weight in self._names:
            if weight.grad is not None:
                by_kind[self._group.kind_of(weight)].append(local(weight.grad))
        # FSDP averages over the workers that have the same part of a weight, and `scale` assumes all.
        parts, squares = self._group.layout.parts, []
        for kind, holding in self._group.holdings.items():
            own = torch.nn.utils.get_total_norm(by_kind[kind]).to(self._group.device).double().square()
            squares.append(holding.holders.all_reduce_sum(own) / parts[kind] ** 2)
        norm = scale * torch.stack(squares).sum().sqrt().item()
        if self._max_grad_norm and norm > self._max_grad_norm:
            scale *= self._max_grad_norm / norm
        for kind, gradients in by_kind.items():
            if gradients:
                torch._foreach_mul_(gradients, scale / parts[kind])
        return norm

    def own_weights_norm(self) -> float:
        """Of the trained weights, or this worker's shards of them."""
        return torch.nn.utils.get_total_norm([local(weight.detach()) for weight in self._names]).item()

    def step(self, learning_rate: float) -> None:
        for updater in self._updaters:
            updater.step(learning_rate)
        self.discard_gradients()

    def discard_gradients(self) -> None:
        for weight in self._names:
            weight.grad = None
