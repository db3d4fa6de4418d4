"""A Ray of our own on this machine, which ends with the command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO
from unittest.mock import patch

import ray
from ray._private.utils import get_num_cpus

from rayapp.cluster.devices import choose_gpus, visible_gpus
from rayapp.cluster.placement import too_many
from rayapp.recipe.schema import Cluster as Settings

# So that a recipe written for a few workers still runs on a laptop.
_WORKERS_PER_CORE = 2


@contextmanager
def embedded_ray(settings: Settings, runs: int) -> Iterator[None]:
    """With room for the workers of up to `runs` runs, or with 0 for tokenizing only."""
    cores, workers = get_num_cpus(), settings.fewest_workers if runs else 1
    if runs > 1 and settings.workers != "auto":
        settings = settings.model_copy(update={"workers": (workers, workers * runs)})
    gpus = choose_gpus(settings, visible_gpus()) if runs else []
    if runs and (gpus or settings.accelerator == "gpu") and workers > len(gpus):
        raise too_many(workers, "GPU", f"this machine has {len(gpus)}")
    if not gpus and workers > _WORKERS_PER_CORE * cores:
        raise too_many(
            workers, "CPU", f"this machine's {cores} cores hold {_WORKERS_PER_CORE * cores} at most"
        )
    # Ray hands out the GPUs that are visible when it starts.
    with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus)} if gpus else {}):
        with _native_errors_to(sys.stderr):
            ray.init("local", include_dashboard=False, num_cpus=max(cores, workers), num_gpus=len(gpus))
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _native_errors_to(log: IO[str]) -> Iterator[None]:
    """Until it has log files of its own, Ray's C++ writes straight to the terminal."""
    terminal = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
