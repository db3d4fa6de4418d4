"""Saying where a worker in this very process is stuck. Nothing can replace it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rayapp.cluster import gil_watch
from rayapp.cluster.hangs import Findings, during
from rayapp.cluster.heartbeat import Heartbeat, heartbeats
from rayapp.cluster.watchdog import Watchdog
from rayapp.runs.activity import Phase
from rayapp.runs.events import Fault

_REMEDY = (
    "With --local nothing can replace it. If it does not go on, end the command and run it again: "
    "it resumes from the last checkpoint."
)


@contextmanager
def watched_here(hang_seconds: float | None, note: Callable[[str], None]) -> Iterator[None]:
    # Batches are read by a thread of this process, so a request for one is seen as such.
    watchdog = Watchdog(hang_seconds, False, lambda *_: Findings(), note)
    named_at, pipe = -1, None

    def check(beat: Heartbeat) -> None:
        nonlocal named_at, pipe
        # Once for each place. Its silence cannot be seen from here, as this thread would be silent too.
        if beat.progress != named_at and (hang := watchdog.check({0: beat}, time.monotonic())):
            named_at = beat.progress
            note(Fault(f"{hang} {_REMEDY}"))
        if hang_seconds and beat.phase != Phase.STARTING and sys.platform == "linux":
            with suppress(OSError):  # Training does not depend on it.
                pipe = pipe or cleanup.enter_context(_gil_watch(beat))
                when = during(beat).replace("in step", "near step")
                pipe(f"{watchdog.limit} Worker 0 on {beat.process.host} hangs {when}\n")

    with ExitStack() as cleanup, heartbeats(check, 0, 1, "", socket.gethostname()):
        yield


@contextmanager
def _gil_watch(beat: Heartbeat) -> Iterator[Callable[[str], object]]:
    arguments = map(str, (beat.process.pid, beat.process.dump_descriptor, beat.process.thread, _REMEDY))
    with subprocess.Popen(
        [sys.executable, "-P", gil_watch.__file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is not for it.
        bufsize=0,
    ) as process:
        pipe = process.stdin
        assert pipe
        os.set_blocking(pipe.fileno(), False)
        try:
            yield lambda line: pipe.write(line.encode())
        finally:
            process.kill()
