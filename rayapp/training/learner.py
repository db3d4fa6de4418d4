"""One worker's part in a step or an evaluation, giving the same result on any number of workers."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from rayapp.data.batches import Batch, format_hash
from rayapp.data.permutation import key_of
from rayapp.errors import UserError
from rayapp.training.group import Group
from rayapp.training.optimizer import Optimizer


@dataclass(frozen=True)
class StepTotals:
    """Over all workers."""

    loss: float
    grad_norm: float
    tokens: int
    batch_hash: str
    flags: list[bool]
    """Each is set if any worker set it."""


class Learner:
    def __init__(
        self,
        objective: torch.nn.Module,
        optimizer: Optimizer,
        group: Group,
        batch_size: int,
        micro_rows: int,
        seed: int,
    ) -> None:
        self.group = group
        self._objective, self._replica, self._optimizer = objective, group.replicate(objective), optimizer
        self._largest_share, self._micro_rows, self._seed = -(-batch_size // group.size), micro_rows, seed

    def state(self) -> dict[str, torch.Tensor]:
        """The live tensors that a checkpoint saves and loads. Tied weights appear once."""
        unique: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self._objective.state_dict(keep_vars=True).items():
            unique.setdefault(id(tensor), (f"weights.{name}", tensor.detach()))
        optimizer = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
        return dict(unique.values()) | optimizer

    def step(
        self, step: int, batch: Batch, learning_rate: float, flags: Callable[[], list[bool]]
    ) -> StepTotals:
        """`flags` is asked as late as possible, and its answer rides on the step's all-reduce."""
        own_loss = self._accumulate_gradients(step, batch)
        # The hash travels in halves, which float64 adds exactly.
        own = [own_loss, batch.loss_terms, batch.tokens, *divmod(batch.row_hash_sum(), 1 << 32), *flags()]
        loss_sum, terms, tokens, hash_high, hash_low, *raised = self.group.sum(own)
        terms = max(terms, 1)
        # DDP averaged the workers' sums; the mean over the step's terms is what is wanted.
        grad_norm = self._optimizer.scale_and_clip(self.group.size / terms)
        require_finite(loss_sum / terms, f"The loss at step {step:,}")
        require_finite(grad_norm, f"The gradient of the loss at step {step:,}")
        self._optimizer.step(learning_rate)
        batch_hash = format_hash((int(hash_high) << 32) + int(hash_low))
        return StepTotals(
            loss_sum / terms, grad_norm, int(tokens), batch_hash, [count > 0 for count in raised]
        )

    @torch.no_grad()
    def evaluate(self, batches: dict[str, Batch]) -> dict[str, float]:
        """The mean loss of each named batch, over the shares of all workers."""
        self._objective.eval()
        losses = {}
        for name, batch in batches.items():
            own = sum(self._objective(part).double() for part in self._micro_batches(batch, len(batch)))
            loss_sum, terms = self.group.sum([float(own), batch.loss_terms])
            losses[name] = require_finite(loss_sum / max(terms, 1), f"The validation loss of {name}")
        self._objective.train()
        return losses

    def _accumulate_gradients(self, step: int, batch: Batch) -> float:
        # Every worker makes as many passes as the one with the most rows.
        parts = list(self._micro_batches(batch, self._largest_share))
        total = torch.zeros((), dtype=torch.float64, device=self.group.device)
        for part in parts:
            torch.manual_seed(key_of(self._seed, step, part.first_row))
            synchronise = self.group.size == 1 or part is parts[-1]
            with nullcontext() if synchronise else self._replica.no_sync():  # type: ignore[operator]
                loss = self._replica(part)
                loss.backward()
            total += loss.detach()
        return total.item()

    def _micro_batches(self, batch: Batch, rows: int) -> Iterator[Batch]:
        return (batch.part(start, start + self._micro_rows) for start in range(0, rows, self._micro_rows))


def require_finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise UserError(
            f"{what} is {'NaN' if math.isnan(value) else 'infinite'}: training diverged. Earlier checkpoints are "
            "kept. Lower train.learning_rate; `rayapp peek RECIPE --step N` shows the text of a step."
        )
    return value
