"""A Ray of our own on this machine, which ends with the command."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private.utils import get_num_cpus

from rayapp.cluster.devices import choose_gpus, visible_gpus
from rayapp.cluster.environment import temporary_environment
from rayapp.cluster.placement import too_many_workers
from rayapp.errors import UserError, brief
from rayapp.recipe.cluster import Cluster as Settings

# So that a recipe written for a few workers still runs on a laptop.
_WORKERS_PER_CORE = 2
_STARTS = 3
# Ray gives its processes a fixed time to start, and then raises a plain Exception or RuntimeError.
_TIMED_OUT = re.compile("timed out|Failed to start GCS", re.IGNORECASE)


@contextmanager
def embedded_ray(settings: Settings, runs: int, note: Callable[[str], None] = print) -> Iterator[None]:
    """Start Ray with resources for the workers of up to `runs` runs. With 0 it only tokenizes."""
    cores, workers = get_num_cpus(), settings.fewest_workers if runs else 1
    if runs > 1 and settings.workers != "auto":
        settings = settings.model_copy(update={"workers": (workers, workers * runs)})
    gpus = choose_gpus(settings, visible_gpus()) if runs else []
    if runs and (gpus or settings.accelerator == "gpu") and workers > len(gpus):
        raise too_many_workers(workers, "GPU", f"this machine has {len(gpus)}")
    if not gpus and workers > _WORKERS_PER_CORE * cores:
        raise too_many_workers(
            workers, "CPU", f"this machine's {cores} cores hold {_WORKERS_PER_CORE * cores} at most"
        )
    # Ray hands out the GPUs that are visible when it starts.
    with temporary_environment({"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus)} if gpus else {}):
        _start(max(cores, workers), len(gpus), note)
        try:
            yield
        finally:
            ray.shutdown()


def _start(cpus: int, gpus: int, note: Callable[[str], None]) -> None:
    for number in range(1, _STARTS + 1):
        try:
            with _native_stderr_redirected():
                ray.init("local", include_dashboard=False, num_cpus=cpus, num_gpus=gpus)
            return
        except Exception as error:
            _end_failed_start()
            if not (isinstance(error, TimeoutError) or _TIMED_OUT.search(str(error))):
                raise
            if number == _STARTS:
                raise UserError(
                    f"Ray did not start in time, in {_STARTS} tries. The machine may be too busy: its load is "
                    f"{psutil.getloadavg()[0]:.1f}. Run the command again when it is quieter, or with --local, "
                    f"which needs no Ray. Ray's logs are in {get_default_ray_temp_dir()}/session_latest/logs, "
                    f"and it said: {brief(error)}"
                ) from None
        note("Ray did not start in time. Trying again.")


def _end_failed_start() -> None:
    """`ray.shutdown` ends only a node that came up. Other processes are found by our session's folder."""
    ray.shutdown()
    session = re.compile(rf"/session_[\d_-]+_{os.getpid()}\b")
    strays = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if session.search(" ".join(child.cmdline())):
                strays += [child, *child.children(recursive=True)]
    for stray in strays:
        with suppress(psutil.Error):
            stray.kill()
    psutil.wait_procs(strays, timeout=5)


@contextmanager
def _native_stderr_redirected() -> Iterator[None]:
    """Until it has log files of its own, Ray's C++ writes straight to the terminal."""
    terminal = os.dup(2)
    os.dup2(sys.stderr.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
