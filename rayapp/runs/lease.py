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
from typing import Any, Self

import psutil

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.folder import RunFolder

FORMAT = 1
RENEWAL_SECONDS = 2.0
SILENCE_SECONDS = 20.0
# Beyond any difference between two machines' clocks.
_LONG_DEAD_SECONDS = 900


class Lease:
    def __init__(self, run: RunFolder, note: Callable[[str], None]) -> None:
        self._run, self._note = run, note
        self._number, self._id = 0, uuid.uuid4().hex
        self._released, self._lost = threading.Event(), threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)

    def __enter__(self) -> Self:
        while True:
            earlier = self._numbers()
            if earlier:
                self._require_dead(earlier[-1])
            self._number = max(earlier, default=0) + 1
            if storage.create(self._uri(self._number), self._content()):
                break
        for number in earlier:
            storage.remove(self._uri(number))
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join(SILENCE_SECONDS)
        if self._renewer.is_alive() or self._lost.is_set():  # The store is down, or the file is not ours.
            return
        with suppress(OSError):  # If it stays, it runs out.
            storage.remove(self._uri(self._number))
            if storage.is_local(self._run.uri):  # A command that got nowhere leaves no folder.
                os.rmdir(self._run.path("lease"))
                os.rmdir(self._run.uri)

    def require_held(self) -> None:
        if self._lost.is_set():
            raise UserError(f"Another job has taken over {self._run.uri}, as this one fell silent. Stopping.")

    def _require_dead(self, number: int) -> None:
        first = self._read(number)
        if first is None or _known_dead(first):
            return
        holder = f"process {first.get('pid', '?')} on {first.get('host', '?')}"
        self._note(f"Checking whether the job that holds this run ({holder}) is alive.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            now = self._read(number)
            if now is None:
                return
            if now != first:
                raise UserError(
                    f"{self._run.uri} is being trained by another job ({holder}). Stop it, or choose another name."
                )

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # Whoever cannot reach the store cannot take over either.
                held = self._read(self._number)
                if max(self._numbers(), default=0) != self._number or (held or {}).get("id") != self._id:
                    self._lost.set()
                    return
                storage.write_bytes(self._uri(self._number), self._content())

    def _content(self) -> bytes:
        holder = {"id": self._id, "host": socket.gethostname(), "pid": os.getpid(), "machine": _machine()}
        return json.dumps({"format": FORMAT, **holder, "renewed": time.time()}).encode()

    def _read(self, number: int) -> dict[str, Any] | None:
        try:
            return storage.read_json(self._uri(number))
        except FileNotFoundError:
            return None
        except UserError:  # Half written.
            return {}

    def _numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in storage.list_names(self._run.path("lease")))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _uri(self, number: int) -> str:
        return self._run.path("lease", f"{number}.json")


def _machine() -> str:
    """Differs between containers that share a host name, and so do their process ids."""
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
