"""Calls a function in a new Python process, for work that hides or patches torch."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from rayapp.errors import UserError

Result = TypeVar("Result")


def call_in_child(call: Callable[[], Result], activity: str, **environment: str) -> Result:
    """`call` and its result must be picklable. A UserError is raised again here."""
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, input=pickle.dumps(call), capture_output=True, env=environment)
    if child.returncode:
        raise RuntimeError(f"{activity} failed:\n{child.stderr.decode(errors='replace')}")
    if isinstance(result := pickle.loads(child.stdout), UserError):
        raise result
    return result


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # What libraries print must not get into the result.
        try:
            pickle.dump(pickle.load(sys.stdin.buffer)(), to_parent)
        except UserError as error:
            pickle.dump(error, to_parent)
    os._exit(0)  # Unloading torch or transformers takes up to a second.
