"""One live job for each run. The holder keeps rewriting a file; a file that stops changing is a dead job's.

Each holder creates the file with the next number, which only one can, so two never take over at once.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.folder import TrainingFolder
from rayapp.threads import in_background

FORMAT = 1
RENEWAL_SECONDS = 2.0
SILENCE_SECONDS = 30.0
# Beyond any difference between two machines' clocks.
_LONG_DEAD_SECONDS = 900
# Beyond even a clock that is set to the wrong time zone.
_NOT_WORTH_WATCHING_SECONDS = 24 * 3600
_WATCHED_RENEWALS = 2.5


@dataclass(frozen=True)
class Claim:
    """One job's lease file. Workers check it too, since they go on while their driver is suspended."""

    run: TrainingFolder
    number: int
    id: str

    def require_held(self) -> None:
        content = _read(self.run, self.number) or {}
        if max(_numbers(self.run), default=0) != self.number or content.get("id") != self.id:
            raise UserError(f"Another job has taken over {self.run.uri}, as this one fell silent. Stopping.")


class Lease:
    claim: Claim

    def __init__(self, run: TrainingFolder, note: Callable[[str], None]) -> None:
        self._run, self._note = run, note
        self._released = threading.Event()

    def __enter__(self) -> Self:
        while True:
            earlier = _numbers(self._run)
            if earlier:
                self._require_dead(earlier[-1])
            self.claim = Claim(self._run, max(earlier, default=0) + 1, uuid.uuid4().hex)
            if storage.create(_uri(self._run, self.claim.number), self._content()):
                break
        self._renewing = in_background(self._renew)
        # Also removes any renewal that a killed job left half written.
        theirs = tuple(f"{dot}{number}.json" for number in earlier for dot in ("", "."))
        for name in storage.list_names(self._run.path("lease")) if earlier else ():
            if name.startswith(theirs):
                storage.remove(self._run.path("lease", name))
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        # If the file stays, it runs out.
        with suppress(OSError, UserError):
            self._renewing.result(SILENCE_SECONDS)
            storage.remove(_uri(self._run, self.claim.number))
            if storage.is_local(self._run.uri):  # A command that got nowhere leaves no folder.
                os.rmdir(self._run.path("lease"))
                os.rmdir(self._run.uri)

    def require_held(self) -> None:
        """Raises if the last renewal found that another job has taken over."""
        if self._renewing.done():
            self._renewing.result()

    def _require_dead(self, number: int) -> None:
        first = _read(self._run, number)
        if first is None or _known_dead(first):
            return
        holder = f"process {first.get('pid', '?')} on {first.get('host', '?')}"
        self._note(f"Checking whether the job that holds this run ({holder}) is alive.")
        if _watch(self._run, number, first, SILENCE_SECONDS) not in (None, first):
            raise UserError(
                f"{self._run.uri} is being trained by another job ({holder}). Stop it, or choose another name."
            )

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # Whoever cannot reach the store cannot take over either.
                self.claim.require_held()
                storage.write_bytes(_uri(self._run, self.claim.number), self._content())

    def _content(self) -> bytes:
        holder = {
            "id": self.claim.id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine(),
        }
        return json.dumps({"format": FORMAT, **holder, "renewed": time.time()}).encode()


@dataclass(frozen=True)
class Holder:
    id: str
    host: str
    renewed: float
    """By its own clock."""
    alive: bool


class LeaseWatcher:
    """Tells whether a run's job is alive, and writes nothing.

    A lease that looks fresh is believed. One that does not may be from another clock, so it is watched for a change.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, float]] = {}
        """By the lease's id: its last renewal, and until when by our clock that shows its job to be alive."""

    def holder(self, run: TrainingFolder) -> Holder | None:
        while (numbers := _numbers(run)) and (lease := _read(run, numbers[-1])):
            name, renewed, now = str(lease.get("id")), lease["renewed"], time.monotonic()
            age, watching = time.time() - renewed, False
            if name in self._seen:
                if self._seen[name][0] != renewed:
                    self._seen[name] = renewed, now + SILENCE_SECONDS
            elif -RENEWAL_SECONDS <= age < SILENCE_SECONDS:
                self._seen[name] = renewed, now + SILENCE_SECONDS - age
            else:
                self._seen[name], watching = (renewed, now), age < _NOT_WORTH_WATCHING_SECONDS
            ended = lease.get("machine") == _machine() and _known_dead(lease)
            seconds = _WATCHED_RENEWALS * RENEWAL_SECONDS if watching and not ended else 0
            if _watch(run, numbers[-1], lease, seconds) == lease:
                return Holder(name, str(lease.get("host")), renewed, not ended and now < self._seen[name][1])
        return None


def _watch(run: TrainingFolder, number: int, lease: dict[str, Any], seconds: float) -> dict[str, Any] | None:
    """The file's content as soon as it is no longer `lease`, or else after `seconds`."""
    pause = RENEWAL_SECONDS / 4
    for _ in range(round(seconds / pause)):  # Time in which the store is down does not count.
        time.sleep(pause)
        if (now := _read(run, number)) != lease:
            return now
    return lease


def _read(run: TrainingFolder, number: int) -> dict[str, Any] | None:
    try:
        content = storage.read_json(_uri(run, number))
    except FileNotFoundError:
        return None
    except UserError:  # Half written.
        return {}
    match content:
        case {"pid": int(), "renewed": float()}:
            return content
    return {}


def _numbers(run: TrainingFolder) -> list[int]:
    stems = (name.removesuffix(".json") for name in storage.list_names(run.path("lease")))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _uri(run: TrainingFolder, number: int) -> str:
    return run.path("lease", f"{number}.json")


def _machine() -> str:
    """Identify this machine and its namespace of process ids. Containers may share a host name."""
    namespace = "/proc/self/ns/pid"
    return storage.digest(
        socket.gethostname(), psutil.boot_time(), os.path.realpath(namespace).rpartition("/")[2]
    )


def _known_dead(lease: dict[str, Any]) -> bool:
    if lease.get("machine") != _machine():
        return time.time() - lease.get("renewed", time.time()) > _LONG_DEAD_SECONDS
    try:
        return psutil.Process(lease["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
