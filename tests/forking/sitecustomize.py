"""Hands this process over to the fork server, if it asks or is listed below. Python runs this file at its start."""

import os
import re
import sys

FORKED = [
    r"\S+/(setup_worker|default_worker|log_monitor|dashboard/agent|agent/main)\.py",
    r"\S+/ray job",
    r"jobs/\w+\.py",
    r"-m (rayapp|benchmarks\.paced)",
]
address = os.environ.get("RAYAPP_TEST_FORK_SERVER")
asked = os.environ.pop("RAYAPP_TEST_FORK", None)
command = sys.orig_argv[2:] if sys.orig_argv[1:2] in (["-u"], ["-P"]) else sys.orig_argv[1:]

if address and (asked or re.match(f"({'|'.join(FORKED)}) ", " ".join(command))):
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b" "], [0, 1, 2])
        server.sendall(json.dumps([command, sys.path, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        os._exit(int(server.makefile().read() or 1))  # The fork's exit status.
