"""Noticing that the head node has died. Ray would wait a minute, and then end this process with status 1."""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray

from rayapp.errors import UserError

_POLL_SECONDS = 2
_SUSPICIOUS_SECONDS = 5
# Of Ray's own patience, in which a fault-tolerant head may come back.
_SHARE_OF_PATIENCE = 0.75


def wait_for_head(address: str, note: Callable[[str], None]) -> None:
    """Before connecting, which would be tried in silence for many minutes. Ray looks `auto` and URLs up itself."""
    if not re.fullmatch(r"[^/]+:\d{1,5}", address) or _answers(address):
        return
    note(_waiting(_patience()))
    deadline = time.monotonic() + _patience()
    while not _answers(address):
        if time.monotonic() > deadline:
            raise ConnectionError("its head node does not answer. Start the cluster, or unset RAY_ADDRESS.")
        time.sleep(_POLL_SECONDS)


@contextmanager
def watching_head(embedded: bool, note: Callable[[str], None]) -> Iterator[None]:
    """Enter it once connected."""
    address, done = ray.get_runtime_context().gcs_address, threading.Event()
    if not _answers(address):  # As through a proxy.
        yield
        return
    if embedded:
        patience: float = _SUSPICIOUS_SECONDS
        message = "Ray's head process has died, perhaps for lack of memory. Run the same command again"
    else:
        patience = _patience()
        message = f"Ray's head node at {address} no longer answers. Start the cluster and run the same command again"
    message += ": it goes on from what was saved."

    def watch() -> None:
        answered, noted = time.monotonic(), False
        while not done.wait(_POLL_SECONDS) and ray.is_initialized():
            if _answers(address):
                answered, noted = time.monotonic(), False
            elif (silence := time.monotonic() - answered) > patience and not done.is_set():
                # The main thread waits inside Ray, where no exception reaches it.
                print(f"error: {message}", file=sys.__stderr__, flush=True)
                os._exit(2)
            elif silence > _SUSPICIOUS_SECONDS and not noted:
                noted = True
                note(_waiting(patience))

    threading.Thread(target=watch, name="head", daemon=True).start()
    try:
        yield
    except Exception:
        if not _answers(address):  # Whatever Ray raised, this is why.
            raise UserError(message) from None
        raise
    finally:
        done.set()


def _patience() -> float:
    return _SHARE_OF_PATIENCE * float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112


def _waiting(seconds: float) -> str:
    return f"Waiting up to {seconds:.0f} s for the head node, which does not answer."


def _answers(address: str) -> bool:
    parts = urlsplit(f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), _POLL_SECONDS).close()
    except OSError:
        return False
    return True
