"""With `--local`, a real thread that is stuck is named with its stack."""

import sys
from contextlib import ExitStack

from tests.processes import started

STUCK = """
import ctypes, sys, threading, time
from rayapp.cluster.local import LocalCluster
from rayapp.recipe.cluster import Cluster
from rayapp.runs.activity import Phase, begin_phase

def reward():
    time.sleep(999)

def native():
    lock, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)

def read(steps):
    return list(steps) if steps[0] < 3 or sys.argv[1] != "read" else reward()

def work(worker):
    batches = worker.stream(read, range(1, 9), 1)
    for step in range(1, 4):
        begin_phase(Phase.STEP, step)
        next(batches)
    globals()[sys.argv[1]]()

settings = Cluster(accelerator="cpu").model_copy(update={"hang_seconds": 3})
LocalCluster(settings).fit(work, lambda note: print(note, flush=True), threading.Event())
"""
EXPECTED = {
    "reward": "it is in reward (mine.py:8) at `time.sleep(999)`, called by work (mine.py:22)",
    "read": "waiting for its batch, which is being read in reward (mine.py:8) at `time.sleep(999)`, called by read",
    "native": "native code that lets no other thread run, in native (mine.py:12)",
}


def test_it_says_what_is_stuck(tmp_path):
    (tmp_path / "mine.py").write_text(STUCK)
    with ExitStack() as stack:
        running = [
            stack.enter_context(started(sys.executable, tmp_path / "mine.py", way)) for way in EXPECTED
        ]
        for process, expected in zip(running, EXPECTED.values(), strict=True):
            process.wait_for("With --local nothing can replace it")
            assert expected in process.output() and process.poll() is None
