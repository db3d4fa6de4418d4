"""Everything Ray, behind a few verbs: connect, map, fit, search and stream. `--local` has the same verbs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from rayapp.cluster.devices import this_machine
from rayapp.cluster.fitter import Fitter
from rayapp.cluster.interface import Capacity, Cluster, Devices, Failure, Job, Pool
from rayapp.cluster.local import LocalCluster
from rayapp.cluster.ray_cluster import RayCluster
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Cluster as Settings
from rayapp.training.worker import Worker

__all__ = [
    "Capacity",
    "Cluster",
    "Devices",
    "Failure",
    "Fitter",
    "Job",
    "Pool",
    "Worker",
    "connect",
    "connect_pool",
    "connect_to_map",
    "connect_with",
    "this_machine",
]


def connect_with(
    settings: Settings,
    batch_size: int,
    log_folder: str | None,
    local: bool,
    note: Callable[[str], None],
    runs: int,
) -> AbstractContextManager[Cluster]:
    """Return this process if `local`, or else Ray, which is started or joined only when there is work for it.

    Every node must be able to write to `log_folder`; work that only reads passes None. `runs` is the most runs
    that will train at once, for which an embedded Ray takes GPUs. No run has more workers than `batch_size`.
    """
    if local:
        return nullcontext(LocalCluster(settings))
    return RayCluster(settings, log_folder, note, runs, batch_size)


def connect(
    recipe: Recipe, log_folder: str, local: bool, note: Callable[[str], None], runs: int = 0
) -> AbstractContextManager[Cluster]:
    return connect_with(recipe.cluster, recipe.train.batch_size, log_folder, local, note, runs)


def connect_to_map(folder: str, local: bool, note: Callable[[str], None]) -> AbstractContextManager[Cluster]:
    return connect_with(Settings(), 1, folder, local, note, runs=0)


def connect_pool(
    settings: Settings, local: bool, note: Callable[[str], None]
) -> AbstractContextManager[Pool]:
    return connect_with(settings, 1, None, local, note, runs=1)
