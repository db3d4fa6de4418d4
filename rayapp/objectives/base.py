"""What the loop asks of an objective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from rayapp.objectives.metrics import MetricAccumulator

Value = TypeVar("Value")


class Collectives(Protocol):
    """All the workers. Every one of them must make each call."""

    @property
    def size(self) -> int: ...

    @property
    def shards_weights(self) -> bool:
        """Whether they hold the model between them, and so must make every forward pass together."""

    def sum(self, values: Sequence[float]) -> list[float]: ...

    def all_gather_int(self, number: int) -> list[int]: ...

    def gather(self, value: Value) -> list[Value]: ...


class MicroBatching(NamedTuple):
    workers: Collectives
    batch_size: int
    rows: int
    """That one forward and backward pass may hold."""
    tokens: int
    """Of that many full rows."""


class StepPlan(NamedTuple):
    parts: list[Any]
    """One for each pass, as many on every worker."""
    terms: float
    """This worker's share of the count that the summed loss is divided by."""
    tokens: int
    loss: float = 0.0
    """That is known without a pass."""


class Objective(torch.nn.Module):
    """The root that DDP or FSDP wraps. Calling it on a part gives that part's summed loss."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapted = hasattr(model, "peft_config")
        self.metrics = MetricAccumulator(())
        self.kept: dict[str, Tensor] = {}
        """Saved with a checkpoint, and loaded if it has them."""
        self.samples: list[dict[str, Any]] = []
        """Of the last step, for the log."""

    def plan(self, batch: Any, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        """Does all that precedes the passes with gradients. Validation has no step."""
        raise NotImplementedError

    def before_forward(self, work: StepPlan, workers: Collectives) -> None:
        """In a step, not in validation."""

    def after_update(self, workers: Collectives) -> dict[str, float]:
        """Returns figures of the whole step."""
        return {}

    def saved_weights(self) -> dict[str, Tensor]:
        """By their names in a checkpoint. Tied weights appear once, frozen ones never."""
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not (self.adapted and isinstance(tensor, torch.nn.Parameter)):
                unique.setdefault(id(tensor), (f"weights.{name}", tensor.detach()))
        return dict(unique.values())

    def infer(self, work: Callable[[], Value]) -> Value:
        """Runs the model without gradients or dropout."""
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
