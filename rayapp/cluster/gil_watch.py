"""A small process beside `--local`, which speaks up when native code lets no thread of that one run.

Each line of its input is a heartbeat: the seconds of silence that are allowed, and how the message would begin.
"""

import os
import select
import sys


def watch(pid: int, descriptor: int, thread: int, remedy: str) -> None:
    limit, subject, silence = float("inf"), "", 0
    while True:
        if select.select([0], [], [], 1)[0]:
            if not (lines := os.read(0, 1 << 16).decode(errors="replace").splitlines()):
                return
            seconds, _, subject = lines[-1].partition(" ")
            limit, silence = float(seconds), 0
        # Counted and not read from a clock, and only while the command is not suspended.
        elif not _is_stopped(pid) and (silence := silence + 1) >= limit:
            # Only now, as most runs never need it.
            from rayapp.cluster.stacks import dumped_stack, in_words

            place = in_words(dumped_stack(pid, descriptor, thread))
            cause = f"it is stuck in native code that lets no other thread run, {place}"
            print(
                f"{subject}, with no answer for {silence} s: {cause}. {remedy}", file=sys.stderr, flush=True
            )
            limit = float("inf")


def _is_stopped(pid: int) -> bool:
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] in "Tt"


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
