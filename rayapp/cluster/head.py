"""Joining a running cluster, and noticing that its head has died. Ray would wait a minute, and then exit with 1."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray

from rayapp.cluster.network import accepts_connections
from rayapp.errors import UserError, brief

_POLL_SECONDS = 2
_SUSPICIOUS_SECONDS = 5
# Ray's own time-out lets a fault-tolerant head come back. Ours must end first.
_SHARE_OF_RAYS_TIMEOUT = 0.75


@contextmanager
def joined_ray(address: str, note: Callable[[str], None]) -> Iterator[None]:
    try:
        try:
            wait_for_head(address, note)
            ray.init(address)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {brief(error)}") from None
        yield
    finally:
        ray.shutdown()


def wait_for_head(address: str, note: Callable[[str], None]) -> None:
    """`ray.init` would try in silence for many minutes. It is left to look up `auto` and URLs."""
    if not re.fullmatch(r"[^/]+:\d{1,5}", address) or _answers(address):
        return
    note(_waiting(_timeout()))
    deadline = time.monotonic() + _timeout()
    while not _answers(address):
        if time.monotonic() > deadline:
            raise ConnectionError("its head node does not answer. Start the cluster, or unset RAY_ADDRESS.")
        time.sleep(_POLL_SECONDS)


@contextmanager
def watching_head(embedded: bool, note: Callable[[str], None]) -> Iterator[None]:
    """End the command with a message if the head stops answering. Ray must be connected already."""
    address, done = ray.get_runtime_context().gcs_address, threading.Event()
    if not _answers(address):  # As through a proxy.
        yield
        return
    if embedded:
        timeout: float = _SUSPICIOUS_SECONDS
        message = "Ray's head process has died, perhaps for lack of memory. Run the same command again"
    else:
        timeout = _timeout()
        message = f"Ray's head node at {address} no longer answers. Start the cluster and run the same command again"
    message += ": it goes on from what was saved."

    def watch() -> None:
        answered, noted = time.monotonic(), False
        while not done.wait(_POLL_SECONDS) and ray.is_initialized():
            if _answers(address):
                answered, noted = time.monotonic(), False
            elif (silence := time.monotonic() - answered) > timeout and not done.is_set():
                # The main thread waits inside Ray, where no exception reaches it.
                print(f"error: {message}", file=sys.__stderr__, flush=True)
                os._exit(2)
            elif silence > _SUSPICIOUS_SECONDS and not noted:
                noted = True
                note(_waiting(timeout))

    threading.Thread(target=watch, name="head", daemon=True).start()
    try:
        yield
    except Exception:
        if not _answers(address):  # Whatever Ray raised, this is why.
            raise UserError(message) from None
        raise
    finally:
        done.set()


def _timeout() -> float:
    return _SHARE_OF_RAYS_TIMEOUT * float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112


def _waiting(seconds: float) -> str:
    return f"Waiting up to {seconds:.0f} s for the head node, which does not answer."


def _answers(address: str) -> bool:
    parts = urlsplit(f"//{address}")
    return accepts_connections(parts.hostname, parts.port or 0)
