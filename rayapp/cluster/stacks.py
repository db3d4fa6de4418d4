"""Reading a thread's stack, also in a process that runs no Python any more, and putting it in words."""

import faulthandler
import functools
import linecache
import os
import re
import signal
import sys
import sysconfig
import tempfile
import time
import traceback
from typing import IO, NamedTuple

# Its default is to be ignored, so it is harmless in a process that has no handler.
_DUMP_SIGNAL = signal.SIGURG
_DUMP_SECONDS = 5
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_RAYAPP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*/(site|dist)-packages/")
_CALLERS_SHOWN = 3


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = list[Frame]
"""The innermost frame comes first."""


def own_stacks() -> dict[int, Stack]:
    return {
        thread: [
            Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(innermost)
        ]
        for thread, innermost in sys._current_frames().items()
    }


def enable_dumps() -> int:
    """Have a signal write this process's stacks to a file, and return its descriptor. That needs no GIL."""
    file = _dump_file(os.getpid())
    faulthandler.register(_DUMP_SIGNAL, file)
    return file.fileno()


@functools.cache
def _dump_file(pid: int) -> IO[bytes]:
    return tempfile.TemporaryFile("a+b")


def dumped_stack(pid: int, descriptor: int, thread: int) -> Stack:
    """Ask another process, which called `enable_dumps`. A stopped one is continued. Empty if it does not answer."""
    try:
        with open(f"/proc/{pid}/fd/{descriptor}", errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _DUMP_SIGNAL)
            os.kill(pid, signal.SIGCONT)
            text, deadline = "", time.monotonic() + _DUMP_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.1)
                text += (more := file.read())
                if text and not more:
                    break
    except OSError:
        return []
    own = next((part for part in text.split("\n\n") if f"{thread:016x}" in part.partition("\n")[0]), "")
    return [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(own)]


def in_words(stack: Stack) -> str:
    """The innermost frame, and its nearest callers in the user's code and in rayapp's."""
    if not stack:
        return "at a place that could not be read"
    innermost, *rest = stack
    callers = [frame for frame in rest if not _is_library(frame)][:_CALLERS_SHOWN]
    source = linecache.getline(innermost.file, innermost.line).strip()
    statement = f" at `{source[:80]}`" if source else ""
    return f"in {_name(innermost)}{statement}" + "".join(f", called by {_name(frame)}" for frame in callers)


def _is_library(frame: Frame) -> bool:
    if frame.file.startswith(_RAYAPP):
        return False
    return frame.file.startswith((_STANDARD_LIBRARY, "<")) or bool(_INSTALLED.match(frame.file))


def _name(frame: Frame) -> str:
    if frame.file.startswith(_RAYAPP):
        file = f"rayapp/{frame.file.removeprefix(_RAYAPP)}"
    elif _INSTALLED.match(frame.file):
        file = _INSTALLED.sub("", frame.file)
    else:  # A job's files are in a temporary copy, whose path says nothing.
        file = os.path.basename(frame.file)
    return f"{frame.function} ({file}:{frame.line})"
