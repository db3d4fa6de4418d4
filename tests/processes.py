"""Servers and commands that a test starts, and that end with it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import uuid

import psutil

from tests.helpers import ROOT, environment, python, wait_for

# For a command whose stderr is checked: Ray logs to the terminal if it was imported before the command began.
UNFORKED = {"RAYAPP_TEST_FORK_SERVER": ""}
# For a command that sitecustomize.py does not list. Its children are not affected.
FORKED = {"RAYAPP_TEST_FORK": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RAYAPP_TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def started(*command, **variables):
    """A process in a group of its own, as in a terminal. It and all that it started end with the block."""
    mark = uuid.uuid4().hex
    # Ray would overwrite the environment, by which its processes are found, with their titles.
    variables = environment(RAYAPP_TEST_MARK=mark, SPT_NOENV="1", **variables)
    with tempfile.TemporaryFile("a+") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=variables, stdout=output, stderr=output, start_new_session=True
        )
        process.output = lambda: os.pread(output.fileno(), 1 << 20, 0).decode()
        process.family = lambda: marked_processes(mark)
        process.wait_for = lambda text, times=1: wait_until_printed(process, text, times)
        try:
            yield process
        finally:
            for member in process.family():
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()


def wait_until_printed(process, text, times):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: process.output().count(text) >= times or process.poll() is not None)
    assert process.output().count(text) >= times, process.output()


@contextlib.contextmanager
def fork_server(*prefix):
    """Gives the variables with which Ray's processes and rayapp's commands are forked, with their imports already done."""
    scripts = ROOT / "tests/forking"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Socket paths must be short.
        variables = {
            "PYTHONPATH": f"{ROOT}{os.pathsep}{scripts}",
            "RAYAPP_TEST_FORK_SERVER": f"{folder}/socket",
            "OMP_NUM_THREADS": "1",  # A pool of threads would not survive the fork.
            # By default an agent ends unless the raylet is its parent.
            "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
            "RAY_enable_metrics_collection": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",  # Or each group of workers ends up to 2 s late.
        }
        with started(
            *prefix, sys.executable, "-u", scripts / "server.py", f"{folder}/socket", **variables
        ) as server:
            server.wait_for("ready")
            yield variables


def train_on_workers(recipe, scenarios, **variables):
    """Trains each scenario in turn, on a real process group. Returns what was printed."""
    done = python(
        ROOT / "tests/training/gloo_workers.py", recipe, json.dumps(scenarios), **variables | FORKED
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@contextlib.contextmanager
def ray_head(*options, port=None, **more):
    """`ray start --head` with a home folder of its own. Gives the variables with which to reach it."""
    port, dashboard = port or free_port(), free_port()
    # Socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        options += (f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={home}/ray")
        options += (f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}")
        variables = {"HOME": home, "PYTHONUNBUFFERED": "1", **more}
        generate = ["ray", "get-auth-token", "--generate"]
        subprocess.run(generate, env=environment(**variables), check=True, capture_output=True)
        with started("ray", "start", "--head", "--block", *options, **variables) as process:
            process.wait_for("Ray runtime started")
            yield {
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "DASHBOARD": f"http://127.0.0.1:{dashboard}",
                **variables,
            }
