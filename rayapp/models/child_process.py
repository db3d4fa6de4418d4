"""Calls a function in a new Python process, for work that hides or patches torch, or runs beside training."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from rayapp.errors import UserError
from rayapp.threads import in_background

Result = TypeVar("Result")
_POLL_SECONDS = 0.2


class Cancelled(Exception):
    """Work in another process was ended before it had a result."""


def call_in_child(
    call: Callable[[], Result], activity: str, cancel: threading.Event | None = None, /, **environment: str
) -> Result:
    """`call` and its result must be picklable. A UserError is raised again here."""
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    pipe, given = subprocess.PIPE, pickle.dumps(call)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            output, errors = _communicate(child, given, cancel)
        finally:
            child.kill()
    if child.returncode:
        raise RuntimeError(f"{activity} failed:\n{errors.decode(errors='replace')}")
    if isinstance(result := pickle.loads(output), UserError):
        raise result
    return result


def _communicate(
    child: subprocess.Popen[bytes], given: bytes, cancel: threading.Event | None
) -> tuple[bytes, bytes]:
    talking = in_background(lambda: child.communicate(given))
    while not wait([talking], _POLL_SECONDS).done:
        if cancel and cancel.is_set():
            child.kill()
            talking.exception()
            raise Cancelled
    return talking.result()


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # What libraries print must not get into the result.
        try:
            pickle.dump(pickle.load(sys.stdin.buffer)(), to_parent)
        except UserError as error:
            pickle.dump(error, to_parent)
    os._exit(0)  # Unloading torch or transformers takes up to a second.
