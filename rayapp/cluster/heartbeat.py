"""A worker's report on its progress, sent every second by a thread of its own."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from rayapp.cluster.stacks import Stack, enable_dumps, in_words, own_stacks
from rayapp.runs.activity import Activity, Phase, current_activity
from rayapp.threads import in_background

BEAT_SECONDS = 1
# All are matched against "file:function".
_WAITING = re.compile(
    r"/torch/distributed/|/torch/nn/parallel/|/rayapp/training/group\.py|:_checksums_of_others$"
)
_IN_RAY_BROADCAST = re.compile(r"/ray/train/collective/")
_COMPILING = re.compile(
    r"/torch/.*/(convert_frame\.py|compile_fx\.py|triton_heuristics\.py:\w*(compile|autotune))"
)
_IN_REQUEST = re.compile(r"/fsspec/asyn\.py")
_BETWEEN_RETRIES = re.compile(r"/rayapp/storage/faults\.py")
_READING = re.compile(r"/rayapp/cluster/prefetch\.py:consume$")


class WorkerProcess(NamedTuple):
    node: str
    host: str
    """For messages."""
    pid: int
    created: float
    thread: int
    dump_descriptor: int


class Stall(NamedTuple):
    """Where a worker is that has made no progress since its last heartbeat."""

    place: str
    collectives: int = 0
    """How many it has begun. The worker that the others wait for has begun fewer."""
    waiting: bool = False
    """For other workers. If this is false it may still be, as a backward pass does not show it."""
    compiling: bool = False
    in_request: bool = False
    """To an object store."""
    reading: bool = False
    """Waiting for its batch."""


class Heartbeat(NamedTuple):
    rank: int
    workers: int
    process: WorkerProcess
    sent: float
    phase: Phase
    step: int
    progress: int
    finished: frozenset[Phase]
    forward_seconds: float
    tokens: int
    stall: Stall | None


@contextmanager
def heartbeats(
    send: Callable[[Heartbeat], object], rank: int, workers: int, node: str, host: str
) -> Iterator[None]:
    """Report on the training that this thread does inside the block."""
    created = psutil.Process().create_time()
    process = WorkerProcess(node, host, os.getpid(), created, threading.get_ident(), enable_dumps())
    activity, finished = Activity(), set[Phase]()
    lock, done = threading.Lock(), threading.Event()

    def beat(stall: Stall | None = None, left: Phase | None = None) -> None:
        with lock:
            finished.update(() if left is None else [left])
            position = activity.phase, activity.step, activity.progress, frozenset(finished)
            work = activity.forward_seconds, activity.tokens
            send(Heartbeat(rank, workers, process, time.monotonic(), *position, *work, stall))

    def keep_beating() -> None:
        progress = activity.progress
        while not done.wait(BEAT_SECONDS):
            before, progress = progress, activity.progress
            beat(_stall(activity, process.thread) if progress == before else None)

    # At once, since the phase may begin by taking the GIL for good, and each phase has its own time limit.
    activity.on_new_phase = lambda previous: beat(left=previous)
    token = current_activity.set(activity)
    beat()
    in_background(keep_beating)
    try:
        yield
    finally:
        done.set()
        current_activity.reset(token)


def _stall(activity: Activity, thread: int) -> Stall:
    stacks = own_stacks()
    stack = stacks.get(thread, [])
    if reading := _has(stack, _READING):
        stack = stacks.get(activity.reader or thread, stack)
    return Stall(
        place="waiting for its batch, which is being read " * reading + in_words(stack),
        collectives=activity.count_collectives(),
        waiting=_has(stack[:1], _WAITING) or _has(stack, _IN_RAY_BROADCAST),
        # A GPU's backward pass is compiled in another thread.
        compiling=any(_has(each, _COMPILING) for each in stacks.values()),
        in_request=_has(stack, _IN_REQUEST) or _has(stack[:1], _BETWEEN_RETRIES),
        reading=reading,
    )


def _has(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(f"{frame.file}:{frame.function}") for frame in stack)
