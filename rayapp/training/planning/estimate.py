"""The result of estimating a run's memory. Needs no torch."""

from dataclasses import dataclass, field

from rayapp.training.cards import GIB

MODEL_STATE_PARTS = ("weights", "gradients", "optimizer state")

BytesByPart = dict[str, int]


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    checkpoint_bytes: int
    flops_per_token: float
    precision: str
    micro_batch_size: int
    parts: BytesByPart
    """One worker's tensors at their peak."""
    available_bytes: int
    trace_error: str | None = None
    """Why the step could not be traced. The activations are then an upper bound."""
    suggestions: list[list[str]] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes

    @property
    def model_state_bytes(self) -> int:
        return sum(self.parts.get(part, 0) for part in MODEL_STATE_PARTS)

    @property
    def shortfall(self) -> str:
        return (
            f"Each worker needs {self.peak_bytes / GIB:,.1f} GiB with a micro-batch of {self.micro_batch_size}, "
            f"and has room for {self.available_bytes / GIB:,.1f}."
        )
