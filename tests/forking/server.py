"""`python server.py SOCKET` imports Ray, torch and rayapp once, and then forks the tests' processes.

Started afresh, a worker or a driver spends up to 10 seconds on imports, and the tests start hundreds. With
sitecustomize.py on its path, such a process only asks for a fork and waits. When either ends, so does the other.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import struct
import sys
import traceback
import types

from rayapp.imports import quick_imports

LIBRARIES = [
    "awkward",
    "bitsandbytes",
    "gigatoken",
    "huggingface_hub.hf_file_system",
    "peft",
    "pyarrow.json",
    "pydantic.v1",
    "ray._private.arrow_serialization",
    "ray.autoscaler.sdk",
    "ray.dag.compiled_dag_node",
    "ray.dashboard.agent",
    "ray.dashboard.modules.aggregator.aggregator_agent",
    "ray.dashboard.modules.job.job_agent",
    "ray.dashboard.modules.reporter.reporter_agent",
    "ray.data._internal.execution.streaming_executor",
    "ray.data._internal.issue_detection.issue_detector_manager",
    "ray.data._internal.logical.optimizers",
    "ray.data._internal.planner.planner",
    "ray.scripts.scripts",
    "rayapp.models.lora",
    "s3fs",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.profiler._cupti_monitor",
]
FAMILIES = ["glm4_moe", "gpt2", "llama", "mixtral", "qwen3", "qwen3_moe"]
PACKAGES = [
    "api",
    "cli",
    "cluster",
    "diagnostics",
    "evaluation",
    "objectives",
    "pipeline",
    "tabular",
    "training",
]


def preload():
    for name in [*LIBRARIES, *(f"transformers.models.{one}.modeling_{one}" for one in FAMILIES)]:
        importlib.import_module(name)
    for name in PACKAGES:
        package = importlib.import_module(f"rayapp.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"rayapp.{name}."):
            if not module.name.endswith("_process"):  # It is a program.
                importlib.import_module(module.name)

    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from rayapp.training.planning import planner

    get_checkpoint_conversion_mapping("llama")  # The first call builds the table of all families.
    os.fsync = lambda descriptor: None  # As in conftest.py.
    planner.call_in_child = functools.partial(planner.call_in_child, RAYAPP_TEST_FORK="1")


def serve(path):
    """Returns in each forked process, with the connection that asked for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def join_host_of(connection):
    """The process that asked may be on one of the hosts of tests/hosts.py."""
    if sys.platform != "linux":
        return
    pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    for kind in ("net", "uts", "mnt"):
        if os.readlink(theirs := f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def take_the_place_of(connection):
    """Adopts the streams, folder and environment of the process that asked. Returns its command."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    join_host_of(connection)
    command, sys.path[:], folder, variables = json.loads(connection.makefile().readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    os.setsid()  # Ray kills a worker's whole process group.
    # SIGIO ends this process when the connection closes, also after setup_worker.py's exec.
    connection.set_inheritable(True)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    return command


def report_exit_to(connection):
    """The process that asked ends with the status that this one gives to `os._exit`."""

    def reporting(status):
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                connection.sendall(str(status).encode())
        real(status)

    pid, real, os._exit = os.getpid(), os._exit, reporting


def run(command):
    """As `python` would. Returns the exit status."""
    try:
        if command[0] == "-m":
            sys.argv[:], sys.path[:0] = command[1:], [os.getcwd()]
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        elif command[0] == "-c":
            sys.argv[:], sys.path[:0] = ["-c", *command[2:]], [""]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(compile(command[1], "<string>", "exec"), vars(main))
        else:
            sys.argv[:], sys.path[:0] = command, [os.path.dirname(os.path.abspath(command[0]))]
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    with quick_imports():
        preload()
    connection = serve(sys.argv[1])
    report_exit_to(connection)
    status = run(take_the_place_of(connection))
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)  # Unloading all the modules would take a second.
