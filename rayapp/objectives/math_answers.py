"""Checks whether a completion gives the expected answer, as mathematics."""

import atexit
import functools
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from rayapp.data.answers import final_answer, plain_number

_PROGRAM = Path(__file__).with_name("math_verify_process.py")
_PERCENT = re.compile(r" ?\\?%$")


def gives_answer(text: str, expected: str) -> bool:
    if (answer := final_answer(text)) is None:
        return False
    first, second = (plain_number(_PERCENT.sub("", one)) for one in (expected, answer))
    if answer == expected or (first is not None and first == second):
        return True
    if first is not None and second is not None and ("%" in expected) == ("%" in answer):
        return False
    return _equal(expected, answer)


class _MathVerify:
    """Runs math-verify in a child process, which a formula such as 9^{9^{9^9}} can kill but not hang.

    The library's own time-outs need the main thread, and cannot interrupt a long multiplication.
    """

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def __call__(self, expected: str, answer: str) -> bool:
        with self._lock:
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C lets the step finish.
            )
            print(json.dumps([expected, answer]), file=self._process.stdin, flush=True)
            if reply := self._process.stdout.readline():
                return bool(json.loads(reply))
            if (code := self._stop()) != -signal.SIGPROF:
                raise RuntimeError(f"The process that compares answers ended with code {code}.")
            return False

    def _stop(self) -> int:
        process, self._process = self._process, None
        if process:
            process.communicate()
        return process.returncode if process else 0


_equal = functools.lru_cache(1 << 14)(_MathVerify())
