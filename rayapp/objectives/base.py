"""The interface between the training loop and an objective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from rayapp.objectives.source_losses import SourceLosses

Value = TypeVar("Value")
PAIR_METRICS = ("accuracy", "chosen_reward", "rejected_reward")


class Collectives(Protocol):
    """Communication among the workers, of which those with the same rows count as one. All must make each call."""

    @property
    def size(self) -> int: ...

    @property
    def shards_weights(self) -> bool:
        """Whether the model is sharded, so that the workers must make every forward pass together."""

    def sum(self, values: Sequence[float]) -> list[float]: ...

    def all_gather_int(self, number: int) -> list[int]: ...

    def gather(self, value: Value) -> list[Value]: ...


class MicroBatching(NamedTuple):
    workers: Collectives
    batch_size: int
    rows: int
    """The micro-batch size."""
    tokens: int
    """The tokens in a micro-batch of full rows."""


class StepPlan(NamedTuple):
    parts: list[Any]
    """The micro-batches. Every worker has the same number."""
    terms: float
    """This worker's share of the count that the summed loss is divided by."""
    tokens: int
    loss: float = 0.0
    """Summed loss that needs no forward pass."""
    later_updates: Sequence["StepPlan"] = ()
    """Further updates of the same step, each made after the one before."""


class Objective(torch.nn.Module):
    """The root module that DDP or FSDP wraps. Calling it on a micro-batch returns the summed loss."""

    METRICS: Sequence[str] = ()

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapted = hasattr(model, "peft_config")
        self.metrics = MetricAccumulator(self.METRICS)
        self.source_losses = SourceLosses()
        self.extra_state: dict[str, Tensor] = {}
        """Extra state that checkpoints save, and restore if they have it."""
        self.samples: list[dict[str, Any]] = []
        """The last step's generated samples, for the log."""
        self.note: Callable[[str], None] = lambda message: None
        """Tells the user something, once for all workers."""

    def plan(self, batch: Any, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        """Splits a batch into micro-batches, after any sampling or scoring. Validation has no `step`."""
        raise NotImplementedError

    def before_forward(self, work: StepPlan, workers: Collectives) -> None:
        """Called before a training step's first micro-batch."""

    def after_update(self, workers: Collectives) -> dict[str, float]:
        """Called after the optimizer step, with every worker as a member. Returns metrics of the whole step."""
        return {}

    def saved_weights(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint holds, by name. Tied weights appear once, frozen ones never."""
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not (self.adapted and isinstance(tensor, torch.nn.Parameter)):
                unique.setdefault(id(tensor), (f"weights.{name}", tensor.detach()))
        return dict(unique.values())

    def infer(self, work: Callable[[], Value]) -> Value:
        """Calls `work` without gradients or dropout."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad():
                return self.with_weights(work)
        finally:
            self.train(was_training)

    def with_weights(self, work: Callable[[], Value]) -> Value:
        """FSDP gathers the outermost weights around this, as it does around `forward`."""
        return work()


class MetricAccumulator:
    """Collects values, such as the accuracy, whose means over a step are logged beside the loss."""

    def __init__(self, names: Sequence[str]) -> None:
        self._added: dict[str, list[Tensor]] = {name: [] for name in names}

    def add(self, **values: Any) -> None:
        for name, some in values.items():
            self._added[name].append(torch.as_tensor(some).detach().double().flatten())

    def drain(self) -> list[float]:
        """Returns a sum and a count for each name, ready for an all-reduce, and starts anew."""
        totals = []
        for added in self._added.values():
            totals += [float(sum(some.sum() for some in added)), float(sum(map(len, added)))]
        self.clear()
        return totals

    def clear(self) -> None:
        for added in self._added.values():
            added.clear()

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        sums = zip(self._added, totals[::2], totals[1::2], strict=True)
        means = {name: total / count for name, total, count in sums if count}
        if "chosen_reward" in means and "rejected_reward" in means:
            means["margin"] = means["chosen_reward"] - means["rejected_reward"]
        return means
