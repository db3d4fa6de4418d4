"""Tells how one run is doing from its status file, its lease and what training has stored."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import yaml

from rayapp import storage
from rayapp.errors import Damaged, UserError
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Holder, LeaseWatcher
from rayapp.runs.segments import MERGED, step_of
from rayapp.runs.status import (
    FELL_SILENT,
    RUN_FILE,
    SWEEP_FILE,
    Status,
    StatusRecord,
    after_silence,
    read_record,
)
from rayapp.runs.step_scores import latest_scores

_TAIL_BYTES = 64 << 10


class Jobs:
    """What the last jobs on a folder have recorded, checked against its lease."""

    def __init__(self, folder: RunFolder, leases: LeaseWatcher) -> None:
        self.folder = folder
        self._warnings: dict[str, list[str]] = {}
        self._records = self._read()
        while True:
            self.holder = leases.holder(folder)
            silent = [one for one in self._records.values() if one and self._is_silent(one)]
            # A job records its end and then gives up its lease, perhaps between our two reads.
            if not silent or (again := self._read()) == self._records:
                break
            self._records = again

    def of(self, file: str) -> tuple[StatusRecord | None, Holder | None, list[str]]:
        """The record, the lease if it is of that record's job, and what was wrong with the file."""
        record, holder, warnings = self._records[file], self.holder, list(self._warnings[file])
        if holder and not (record and record.job == holder.id):
            if any(other and other.job == holder.id for other in self._records.values()):
                holder = None
            elif holder.alive:  # It has only just begun, or is of an earlier release.
                return None, holder, warnings
        if record and self._is_silent(record):
            last_seen = holder.renewed if holder and holder.id == record.job else 0
            record = after_silence(replace(record, updated=max(record.updated, last_seen)))
        return record, holder, warnings

    def _is_silent(self, record: StatusRecord) -> bool:
        alive = self.holder and self.holder.alive and self.holder.id == record.job
        return record.state == "running" and not alive

    def _read(self) -> dict[str, StatusRecord | None]:
        records: dict[str, StatusRecord | None] = {RUN_FILE: None, SWEEP_FILE: None}
        for file in records:
            with collecting(self._warnings.setdefault(file, [])):
                self._warnings[file].clear()
                records[file] = read_record(self.folder.path(file))
        return records


def run_status(
    run: RunFolder, record: StatusRecord | None, holder: Holder | None, warnings: list[str]
) -> Status:
    """The files that training needs outrank the record, which may lag or be of an earlier job."""
    result, finished = None, True  # Even a damaged summary shows that it finished.
    with collecting(warnings):
        finished = bool(result := run.result())
    checkpoint = run.checkpoints().newest()
    saved, recorded = checkpoint.step if checkpoint else 0, record is not None
    record = record or record_of_holder(holder) or StatusRecord(state="stopped")
    if not recorded:
        record = replace(record, steps=_planned_steps(run))
    if not recorded or record.state != "running":
        record = _with_last_metrics(run, record, saved)
    if record.message == FELL_SILENT:  # It may have got further than its last record.
        record = after_silence(replace(record, step=max(record.step, saved)))
    if finished and not (recorded and (record.state == "running" or record.phase == "finishing")):
        record = replace(record, state="finished", message=None)
    elif not finished and record.state == "finished":
        record = replace(record, state="stopped")
    if result and record.state != "running":
        steps = max(record.steps or 0, result.steps)
        record = replace(
            record, step=result.steps, steps=steps, validation_loss=_finite(result.validation_loss)
        )
    status = status_of(run, record, holder, warnings)
    with collecting(warnings):
        for scored in (one for one in latest_scores(run, most=1) if one.scores):
            status = replace(status, scores=scored.scores, scores_step=scored.step)
    return replace(
        status, step=max(record.step, saved), last_checkpoint=checkpoint.step if checkpoint else None
    )


def status_of(folder: RunFolder, record: StatusRecord, holder: Holder | None, warnings: list[str]) -> Status:
    status = Status(
        folder.name,
        folder.uri,
        "run",
        record.state,
        message=record.message,
        step=record.step,
        steps=record.steps,
        loss=record.loss,
        validation_loss=record.validation_loss,
        tokens_per_second=record.tokens_per_second,
        workers=record.workers,
        last_fault=record.last_fault,
        updated=record.updated or None,
        warnings=warnings,
    )
    if not (holder and record.state == "running"):
        return status
    return replace(
        status,
        phase=record.phase if record.job else None,
        seconds_left=record.seconds_left if record.phase == "training" else None,
        seconds_since_step=record.stepped and max(0.0, holder.renewed - record.stepped),
        host=holder.host,
    )


def record_of_holder(holder: Holder | None) -> StatusRecord | None:
    """For a job that has left only its lease."""
    if not holder:
        return None
    record = StatusRecord(updated=holder.renewed)
    return record if holder.alive else after_silence(record)


def _with_last_metrics(run: RunFolder, record: StatusRecord, saved: int) -> StatusRecord:
    """Takes the figures of the last line of metrics.jsonl, if it is the latest that is known."""
    try:
        size = storage.file_size(run.path(MERGED))
        tail = storage.read_bytes(run.path(MERGED), max(0, size - _TAIL_BYTES)) if size else b""
    except FileNotFoundError:
        return record
    last = next((json.loads(line) for line in reversed(tail.splitlines()) if step_of(line)), None)
    if not last or last["step"] < saved or last["step"] <= record.step:
        return record
    figures: dict[str, Any] = {
        key: _finite(last.get(key)) for key in ("loss", "tokens_per_second", "workers")
    }
    return replace(
        record, step=last["step"], updated=record.updated or _finite(last.get("time")) or 0, **figures
    )


def _planned_steps(run: RunFolder) -> int | None:
    """From recipe.yaml, since run.json lists every shard."""
    with suppress(FileNotFoundError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return int(yaml.safe_load(storage.read_bytes(run.path("recipe.yaml")))["train"]["steps"])
    return None


def _finite(value: Any) -> Any:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


@contextmanager
def collecting(warnings: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        warnings.append(error.finding if isinstance(error, Damaged) else str(error))
