"""What a training worker is doing at this moment. The loop writes it, and the worker's heartbeat reads it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum


class Phase(IntEnum):
    """In the order in which they come."""

    STARTING = 0
    FIRST_STEP = 1
    STEP = 2
    VALIDATION = 3
    CHECKPOINT = 4
    FINISHING = 5


@dataclass
class Activity:
    phase: Phase = Phase.STARTING
    step: int = 0
    progress: int = 0
    """A count that rises with each phase, micro-batch and generated token."""
    forward_seconds: float = 0.0
    """In training's forward passes so far, without the waits for other workers."""
    tokens: int = 0
    """In those passes."""
    reader: int | None = None
    """The thread that reads the batches."""
    count_collectives: Callable[[], int] = int
    on_new_phase: Callable[[Phase], None] = lambda previous: None


current_activity: ContextVar[Activity] = ContextVar("current_activity", default=Activity())  # noqa: B039
"""The default is for work that nothing watches."""


def begin_phase(phase: Phase, step: int) -> None:
    activity = current_activity.get()
    previous = activity.phase
    activity.phase = Phase.FIRST_STEP if (previous, phase) == (Phase.STARTING, Phase.STEP) else phase
    activity.step = step
    activity.progress += 1
    if activity.phase != previous:
        activity.on_new_phase(previous)


def mark_progress() -> None:
    current_activity.get().progress += 1
