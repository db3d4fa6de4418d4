"""Keeps a job's status in memory, from the events that its driver sees."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from rayapp.errors import UserError
from rayapp.runs.events import Event, Fault, Saved, Started, StepDone
from rayapp.runs.status import LastFault, Phase, State, StatusRecord, after_silence, read_record

# The time left follows the pace of this many samples, a second or more apart, with their validations and saves.
_PACE_SAMPLES = 600
_LONGEST_MESSAGE = 2000


class StatusTracker:
    def __init__(self, taken: int = 0, previous: StatusRecord | None = None) -> None:
        """`taken` is the step that the job begins from, and `previous` what the job before it left."""
        self.previous = previous
        self.saved = taken
        """The step that another job would resume from."""
        self.began_training = False
        self.record = StatusRecord(step=taken)
        self.started: Started | None = None
        self._pace: deque[tuple[float, int]] = deque(maxlen=_PACE_SAMPLES)
        if previous:
            ended = after_silence(previous) if previous.state == "running" else previous
            kept = replace(ended, state="running", phase="preparing", message=None, stepped=None)
            self.record = kept if ended.step == taken else replace(self.record, last_fault=ended.last_fault)

    @classmethod
    def continuing(cls, uri: str, taken: int) -> "StatusTracker":
        with suppress(UserError, OSError):
            return cls(taken, read_record(uri))
        return cls(taken)

    def enter(self, phase: Phase) -> None:
        self.began_training |= phase == "starting"
        if self.record.phase != "stopping" or phase == "finishing":
            self.record.phase, self.record.message = phase, None

    def add(self, event: Event) -> None:
        record = self.record
        if isinstance(event, str):
            record.message = event[:_LONGEST_MESSAGE]
            if isinstance(event, Fault):
                record.last_fault = LastFault(record.message, record.step, time.time())
        elif isinstance(event, Started):
            if event.taken != record.step:
                record.loss = record.validation_loss = None
            self.saved, record.step, record.steps = event.taken, event.taken, event.steps
            self.started, record.seconds_left = event, None
            self._pace.clear()
            self.enter("training")
        elif isinstance(event, Saved):
            self.saved = event.step
        elif isinstance(event, StepDone):
            self._step_done(event)

    def resume_point(self, name: str = "the run") -> str:
        return f"{name} resumes from step {self.saved:,}" if self.saved else f"{name} starts afresh"

    def end(self, state: State, message: str | None = None) -> None:
        self.record.message = None
        if message:
            self.add(Fault(message) if state == "failed" else message)
        self.record.state = state

    def _step_done(self, done: StepDone) -> None:
        record, now = self.record, time.monotonic()
        record.step, record.stepped, record.message = done.step, time.time(), None
        record.workers, record.tokens_per_second = done.workers, done.tokens_per_second
        if math.isfinite(done.loss):  # That of a skipped step may not be.
            record.loss = done.loss
        if (held_out := done.validation_loss) is not None and math.isfinite(held_out):
            record.validation_loss = held_out
        if not self._pace or now - self._pace[-1][0] >= 1:
            self._pace.append((now, done.step))
            since, first = self._pace[0]
            if self.started and done.step > first:
                record.seconds_left = self.started.seconds_left(now - since, first, done.step)
