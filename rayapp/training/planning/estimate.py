"""The result of estimating a run's memory. Needs no torch."""

from dataclasses import dataclass, field

from rayapp.recipe import Recipe
from rayapp.training.cards import GIB

MODEL_STATE_PARTS = ("weights", "gradients", "optimizer state")
TEACHER = "teacher"

BytesByPart = dict[str, int]


@dataclass(frozen=True)
class Choice:
    """What `cluster.parallelism: auto` has picked."""

    cluster: tuple[tuple[str, str | int], ...]
    """Keys of that section, with their values."""
    activation_checkpointing: bool | str
    reason: str = ""

    def applied_to(self, recipe: Recipe) -> Recipe:
        train = recipe.train.model_copy(update={"activation_checkpointing": self.activation_checkpointing})
        return recipe.model_copy(
            update={"cluster": recipe.cluster.model_copy(update=dict(self.cluster)), "train": train}
        )

    @property
    def overrides(self) -> list[str]:
        mode = self.activation_checkpointing
        keys = [f"cluster.{key}={value}" for key, value in self.cluster if value != 1]
        return keys + [f"train.activation_checkpointing={str(mode).lower()}"] * bool(mode)

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)}: {self.reason}."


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
    choice: Choice | None = None
    teacher_flops_per_token: float = 0.0
    """What training the teacher would take, of which its forward pass is a third."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes

    @property
    def model_state_bytes(self) -> int:
        return sum(self.parts.get(part, 0) for part in (*MODEL_STATE_PARTS, TEACHER))

    @property
    def shortfall(self) -> str:
        return (
            f"Each worker needs {self.peak_bytes / GIB:,.1f} GiB with a micro-batch of {self.micro_batch_size}, "
            f"and has room for {self.available_bytes / GIB:,.1f}."
        )
