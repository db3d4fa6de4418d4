"""`python -m benchmarks.paced PACE_FILE train|sweep …`: rayapp, pausing after each step as a file says.

A tiny model would otherwise finish before anything could happen to its cluster.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from rayapp.cli import main
from rayapp.pipeline import fitting, trials
from rayapp.runs.activity import mark_progress
from rayapp.runs.events import Event, StepDone
from rayapp.training.job import TrainingJob
from rayapp.training.main import train_on_worker


class Pace:
    def __init__(self, path: Path) -> None:
        self.path = path

    def set(self, seconds: float, after: int = 0, exempt: str = "") -> None:
        """Pause after each step beyond `after`, in every run but the one named `exempt`. It shortens a pause too."""
        self.path.with_suffix(".new").write_text(json.dumps([seconds, after, exempt]))
        self.path.with_suffix(".new").replace(self.path)

    def has_paused_at(self, step: int) -> bool:
        return self.path.with_suffix(f".{step}").exists()

    def pause(self, run: str, step: int) -> None:
        began = time.monotonic()
        while True:
            seconds, after, exempt = json.loads(self.path.read_text())
            if step <= after or run == exempt or time.monotonic() - began >= seconds:
                return
            self.path.with_suffix(f".{step}").touch()
            mark_progress()  # A pause is not a hang.
            time.sleep(0.05)

    def hang(self, pid: int, holding_gil: bool) -> None:
        """Have the worker in that process hang in its next step."""
        self.path.with_suffix(f".{'native' if holding_gil else 'python'}-{pid}").touch()

    def hang_if_told(self) -> None:
        if self.path.with_suffix(f".python-{os.getpid()}").exists():
            time.sleep(10**6)
        if self.path.with_suffix(f".native-{os.getpid()}").exists():
            lock, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
            libc.pthread_mutex_lock(lock)
            libc.pthread_mutex_lock(lock)


if __name__ == "__main__":
    pace = Pace(Path(sys.argv.pop(1)))

    def paced(job: TrainingJob, worker: Any) -> Any:
        post, stop_requested = worker.post, worker.stop_requested

        def post_and_pause(event: Event) -> None:
            post(event)
            if isinstance(event, StepDone):
                pace.pause(Path(job.run.uri).name, event.step)

        worker.post = post_and_pause
        worker.stop_requested = lambda: (
            pace.hang_if_told() or stop_requested()
        )  # Every rank asks in each step.
        return train_on_worker(job, worker)

    def paced_trial(*arguments: Any) -> Any:
        """This runs in the trial's own process, which needs the same replacement."""
        fitting.train_on_worker = paced
        return fitting.fit(*arguments)

    fitting.train_on_worker, trials.fit = paced, paced_trial
    main()
