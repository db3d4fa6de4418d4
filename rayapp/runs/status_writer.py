"""Writes a job's status files from a thread, so that training never waits for them or fails with them."""

import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

from rayapp import storage
from rayapp.runs.lease import Claim
from rayapp.runs.status import StatusRecord, write_record
from rayapp.runs.status_tracker import StatusTracker
from rayapp.threads import in_background

WRITE_SECONDS = 2.0
_LAST_WRITE_SECONDS = 10


class StatusWriter:
    """Only the holder of the lease writes, so a job that is refused or replaced changes no status."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._records: dict[str, StatusRecord | None] = {}
        self._written: dict[str, StatusRecord | None] = {}
        self._wake, self._closed = threading.Event(), False
        self._writing = in_background(self._write_until_closed)

    def track(self, uri: str, taken: int) -> StatusTracker:
        """From now on, the file follows the tracker."""
        if latest := self._records.get(uri):  # The file may lag behind a trial that is run again.
            tracker = StatusTracker(taken, latest)
        else:
            tracker = StatusTracker.continuing(uri, taken)
        tracker.record.job = self._claim.id
        self._records[uri] = tracker.record
        self.write_soon()
        return tracker

    def restore(self, uri: str, previous: StatusRecord | None) -> None:
        self._records[uri] = previous

    def write_soon(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.write_soon()
        wait([self._writing], _LAST_WRITE_SECONDS)

    def _write_until_closed(self) -> None:
        last = False
        while not last:
            self._wake.wait(WRITE_SECONDS)
            self._wake.clear()
            last = self._closed
            with suppress(Exception):  # What was not written is tried again.
                self._write_changed()

    def _write_changed(self) -> None:
        copies = {uri: record and replace(record) for uri, record in self._records.copy().items()}
        changed = [uri for uri in copies if uri not in self._written or self._written[uri] != copies[uri]]
        if changed:
            self._claim.require_held()
        for uri in reversed(changed):  # A sweep's own file goes after its trials'.
            if not (record := copies[uri]):
                storage.remove(uri)
            else:
                ours = record.job == self._claim.id
                write_record(uri, replace(record, updated=time.time()) if ours else record)
            self._written[uri] = record
