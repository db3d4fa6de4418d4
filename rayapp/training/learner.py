"""One worker's part in a step or an evaluation, giving the same result on any number of workers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from rayapp.data.batches import Batch, format_hash
from rayapp.data.permutation import key_of
from rayapp.errors import Diverged
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated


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
        parallel: Replicated,
        optimizer: Optimizer,
        batch_size: int,
        micro_rows: int,
        seed: int,
        peak_tokens_per_second: float | None,
    ) -> None:
        self.group, self.micro_rows = parallel.group, micro_rows
        self.peak_tokens_per_second = peak_tokens_per_second
        self._objective, self._parallel, self._optimizer = objective, parallel, optimizer
        self._largest_share, self._seed = -(-batch_size // self.group.size), seed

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
        # The wrapper averaged the workers' sums; the mean over the step's terms is what is wanted.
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
            rows = max(self.group.from_each(len(batch)))
            with torch.compiler.set_stance("force_eager"):  # Too little work to repay compiling its shapes.
                own = sum(self._objective(part).double() for part in self._micro_batches(batch, rows))
            loss_sum, terms = self.group.sum([float(own), batch.loss_terms])
            losses[name] = require_finite(loss_sum / max(terms, 1), f"The validation loss of {name}")
        self._objective.train()
        return losses

    def _accumulate_gradients(self, step: int, batch: Batch) -> float:
        parts = list(self._micro_batches(batch, self._largest_share))
        total = torch.zeros((), dtype=torch.float64, device=self.group.device)
        for part in parts:
            torch.manual_seed(key_of(self._seed, step, part.first_row))
            total += self._parallel.backward(part, last=part is parts[-1])
        return total.item()

    def _micro_batches(self, batch: Batch, rows: int) -> Iterator[Batch]:
        """Every worker makes as many passes as the one with the most rows, which has `rows`."""
        return (batch.part(start, start + self.micro_rows) for start in range(0, rows, self.micro_rows))


def require_finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise Diverged(
            f"{what} is {'NaN' if math.isnan(value) else 'infinite'}: training diverged. Earlier checkpoints are "
            "kept. Lower train.learning_rate; `rayapp peek RECIPE --step N` shows the text of a step."
        )
    return value
