"""One worker's part in a step or an evaluation, giving the same result on any number of workers."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch

from rayapp.data.order.batches import WorkerBatch, format_hash
from rayapp.data.permutation import key_of
from rayapp.errors import Diverged
from rayapp.objectives.base import MicroBatching, Objective, StepPlan
from rayapp.runs.activity import current_activity
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated


@dataclass(frozen=True)
class StepTotals:
    """A step's results, over all workers."""

    loss: float
    grad_norm: float
    tokens: int
    batch_hash: str
    flags: list[bool]
    """Each is set if any worker set it."""
    metrics: dict[str, float]
    samples: list[dict[str, Any]]
    skipped: bool
    loss_by_source: dict[str, float]


class Validation(NamedTuple):
    losses: dict[str, float]
    """By source."""
    metrics: dict[str, float]
    """Over the rows of all sources."""


def require_finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise Diverged(f"{what} is {'NaN' if math.isnan(value) else 'infinite'}")
    return value


def accept_if_finite(step: int, loss: float, grad_norm: float) -> bool:
    require_finite(loss, f"The loss at step {step:,}")
    require_finite(grad_norm, f"The gradient of the loss at step {step:,}")
    return True


class Trainer:
    def __init__(
        self,
        objective: Objective,
        parallel: Replicated,
        optimizer: Optimizer,
        micro_batching: MicroBatching,
        seed: int,
        peak_tokens_per_second: float | None,
    ) -> None:
        self.group, self.micro_batch_size = parallel.group, micro_batching.rows
        self.peak_tokens_per_second = peak_tokens_per_second
        self.objective, self._parallel, self._optimizer = objective, parallel, optimizer
        self._micro_batching, self._seed = micro_batching, seed

    def state(self, blank: bool = False) -> dict[str, torch.Tensor]:
        """The tensors that a checkpoint saves and fills, as in `Optimizer.state`. Call `loaded` afterwards."""
        return self.objective.saved_weights() | self._optimizer.state(blank) | self.objective.extra_state

    def loaded(self, state: dict[str, torch.Tensor]) -> None:
        self._optimizer.loaded(state)

    def step(
        self,
        step: int,
        batch: WorkerBatch,
        learning_rate: float,
        flags: Callable[[], list[bool]],
        batch_size: int | None = None,
        accepts: Callable[[int, float, float], bool] = accept_if_finite,
    ) -> StepTotals:
        """Make a step's updates, if `accepts` its number and the loss and gradient norm of the first.

        `flags` is called as late as possible, and goes into the step's all-reduce.
        """
        micro_batching = self._micro_batching._replace(
            batch_size=batch_size or self._micro_batching.batch_size
        )
        plan = self.objective.plan(batch, step, micro_batching)
        first = self._update(step, batch, plan, learning_rate, flags, accepts)
        if first.skipped or not plan.later_updates:
            return first
        each = [first]
        each += [
            self._update(step, batch, one, learning_rate, flags, accept_if_finite)
            for one in plan.later_updates
        ]
        names = dict.fromkeys(name for one in each for name in one.metrics)
        means = {name: fmean(one.metrics[name] for one in each if name in one.metrics) for name in names}
        # The gradient norm stays the first's, as a resumed run looks for spikes by the logged ones.
        return replace(first, loss=fmean(one.loss for one in each), metrics=means, flags=each[-1].flags)

    def _update(
        self,
        step: int,
        batch: WorkerBatch,
        plan: StepPlan,
        learning_rate: float,
        flags: Callable[[], list[bool]],
        accepts: Callable[[int, float, float], bool],
    ) -> StepTotals:
        metrics = self.objective.metrics
        self.objective.before_forward(plan, self.group.data)
        own_loss, metric_sums = self._accumulate_gradients(step, plan), metrics.drain()
        source_sums = self.objective.source_losses.drain()
        # The hash travels in halves, which float64 adds exactly.
        own = [
            own_loss,
            plan.terms,
            plan.tokens,
            *divmod(batch.row_hash_sum(), 1 << 32),
            *source_sums,
            *metric_sums,
        ]
        loss_sum, terms, tokens, hash_high, hash_low, *rest = self.group.sum(
            [*self.group.data.counted_once(own), *flags()]
        )
        source_sums, rest = rest[: len(source_sums)], rest[len(source_sums) :]
        terms = max(terms, 1)
        # The wrapper averaged the workers' sums; the mean over the step's terms is what is wanted.
        grad_norm = self._optimizer.scale_and_clip(self.group.size / terms)
        means = metrics.means(rest[: len(metric_sums)])
        if accepted := accepts(step, loss_sum / terms, grad_norm):
            self._optimizer.step(learning_rate)
            means |= self.objective.after_update(self.group)
        else:
            self._optimizer.discard_gradients()
        return StepTotals(
            loss=loss_sum / terms,
            grad_norm=grad_norm,
            tokens=int(tokens),
            batch_hash=format_hash((int(hash_high) << 32) + int(hash_low)),
            flags=[count > 0 for count in rest[len(metric_sums) :]],
            metrics=means,
            samples=self.objective.samples,
            skipped=not accepted,
            loss_by_source=self.objective.source_losses.means(source_sums),
        )

    @torch.no_grad()
    def evaluate(self, batches: Mapping[str, WorkerBatch]) -> Validation:
        """The mean loss of each named batch, over all workers."""
        self.objective.eval()
        losses, metrics = {}, self.objective.metrics
        for name, batch in batches.items():
            plan = self.objective.plan(batch, None, self._micro_batching)
            with _uncompiled():
                own = sum(self.objective(micro_batch).double() for micro_batch in plan.parts)
            loss_sum, terms = self.group.data.sum([plan.loss + float(own), plan.terms])
            if terms or plan.parts:  # Otherwise every reward was skipped, and 0 would pass for a score.
                losses[name] = require_finite(loss_sum / max(terms, 1), f"The validation loss of {name}")
        losses = losses if len(losses) == len(batches) else {}  # A mean of fewer sources would not compare.
        self.objective.train()
        metric_sums = metrics.drain()
        return Validation(losses, metrics.means(metric_sums and self.group.data.sum(metric_sums)))

    def require_finite_weights(self, step: int) -> None:
        """A validation may not show it: a run may hold nothing out, and GRPO's rewards stay finite."""
        (norm,) = self.group.sum([self._optimizer.own_weights_norm()])
        require_finite(norm, f"The norm of the weights after step {step:,}")

    def _accumulate_gradients(self, step: int, plan: StepPlan) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self.group.device)
        for micro_batch in plan.parts:
            # Tensor workers must drop the same values, and the spans of a row different ones.
            span = [self.group.split.context.rank] * (self.group.layout.context > 1)
            _seed(self.group.device, key_of(self._seed, step, micro_batch.first_row, *span))
            total += self._parallel.backward(micro_batch, last=micro_batch is plan.parts[-1])
        current_activity.get().tokens += plan.tokens
        return total.item()


def _seed(device: torch.device, key: int) -> None:
    """`torch.manual_seed` formats a traceback for each absent kind of device, which outlasts a small step."""
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def _uncompiled() -> AbstractContextManager[Any]:
    """Validation is too little work to repay compiling its shapes. `set_stance` would import the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
