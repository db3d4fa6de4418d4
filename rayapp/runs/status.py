"""What a job says about itself in status.json, and what `rayapp status` makes of it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from rayapp import storage

FORMAT = 2
RUN_FILE, SWEEP_FILE = "status.json", "trials/sweep-status.json"
"""A run and a sweep of the same name share a folder."""
FELL_SILENT = "The job fell silent. It was killed or suspended, or has lost its machine or the storage."

State = Literal["running", "stopped", "failed", "finished"]
Phase = Literal["preparing", "tokenizing", "starting", "training", "stopping", "finishing"]
TRIAL_STATES: dict[str, State] = {
    "completed": "finished",
    "paused": "stopped",
    "stopped": "stopped",
    "skipped": "stopped",
    "diverged": "failed",
    "out_of_memory": "failed",
    "failed": "failed",
}
"""By the status with which a trial has left its sweep's workers."""


@dataclass(frozen=True)
class LastFault:
    message: str
    step: int
    time: float


@dataclass
class StatusRecord:
    """The content of status.json. Its times are by the job's clock."""

    job: str = ""
    """The id of the job's lease. `running` is true only while that lease is renewed."""
    state: State = "running"
    phase: Phase = "preparing"
    message: str | None = None
    step: int = 0
    steps: int | None = None
    stepped: float | None = None
    loss: float | None = None
    validation_loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    workers: int | None = None
    last_fault: LastFault | None = None
    updated: float = 0.0


@dataclass(frozen=True)
class Status:
    """A run, a sweep or a trial as it is now. docs/status.md describes the fields."""

    name: str
    folder: str
    kind: Literal["run", "sweep", "trial"]
    state: State | Literal["unknown"]
    phase: Phase | None = None
    message: str | None = None
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    validation_loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    seconds_since_step: float | None = None
    workers: int | None = None
    last_checkpoint: int | None = None
    last_fault: LastFault | None = None
    host: str | None = None
    updated: float | None = None
    warnings: list[str] = field(default_factory=list)
    trials: list["Status"] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    scores_step: int | None = None


def write_record(uri: str, record: StatusRecord) -> None:
    storage.write_checked_json(uri, {"format": FORMAT, **asdict(record)})


def read_record(uri: str) -> StatusRecord | None:
    """None if there is no such file, as in the runs of earlier releases."""
    remedy = "Delete it: only `rayapp status` reads it."
    try:
        content = storage.read_checked_json(uri, FORMAT, remedy)
    except FileNotFoundError:
        return None
    del content["format"]
    with storage.parsing(uri, remedy):
        fault = content.pop("last_fault")
        return StatusRecord(**content, last_fault=fault and LastFault(**fault))


def after_silence(record: StatusRecord) -> StatusRecord:
    """The end of a job that could not record it."""
    if record.phase == "stopping":
        return replace(
            record, state="stopped", message="The job was asked to stop, and killed before it had ended."
        )
    fault = LastFault(FELL_SILENT, record.step, record.updated)
    return replace(record, state="failed", message=FELL_SILENT, last_fault=fault)
