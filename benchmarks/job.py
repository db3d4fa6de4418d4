"""`rayapp train` on a cluster, paced, and followed by what it prints."""

import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path
from typing import TypeVar

from benchmarks.nodes import Nodes
from benchmarks.paced import Pace
from tests.processes import UNFORKED

Value = TypeVar("Value")


class Job:
    def __init__(self, recipe: Path, nodes: Nodes, pace: Pace) -> None:
        self._command = [sys.executable, "-m", "benchmarks.paced", pace.path, "train", recipe]
        self._variables, self.pace = environ | nodes.variables | UNFORKED, pace
        self.lines: list[str] = []
        self.first_steps: list[float] = []
        """When each group of workers had taken a step."""
        self.workers = 0
        """Of the last group, from its first step until it is asked to stop."""
        self._start()

    def restart(self, number: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        self.process.send_signal(number)
        self.process.wait(300)
        meanwhile()
        self._start()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    def seconds_to_train_after(self, fault: Callable[[], object]) -> float:
        began, groups = time.monotonic(), len(self.first_steps)
        fault()
        self.wait_until(lambda: len(self.first_steps) > groups)
        return self.first_steps[-1] - began

    def wait_until(self, condition: Callable[[], Value | None]) -> Value:
        began = time.monotonic()
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() - began > 300:
                raise SystemExit("Training did not go on.")
            time.sleep(0.2)
        return value

    def require_shown(self, pattern: str, first_line: int) -> None:
        if not any(re.search(pattern, line) for line in self.lines[first_line:]):
            raise SystemExit(f"No message matches {pattern}")

    def _start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._variables, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._follow, args=(self.process,), daemon=True).start()

    def _follow(self, process: subprocess.Popen[str]) -> None:
        starting = 0
        for line in process.stdout or ():
            print(f"    {time.strftime('%X')} {line}", end="", file=sys.stderr)
            self.lines.append(line)
            if began := re.search(r"(\d) CPU worker", line):
                starting = int(began[1])
            elif starting and line.startswith("step"):
                self.first_steps.append(time.monotonic())
                self.workers, starting = starting, 0
            elif line.startswith("Saving"):
                self.workers = 0
