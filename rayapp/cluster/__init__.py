"""Everything Ray, behind a few verbs: connect, map, fit, search and stream. `--local` has the same verbs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from rayapp.cluster.devices import this_machine
from rayapp.cluster.fitter import Fitter
from rayapp.cluster.interface import Capacity, Cluster, Devices, Failure, Pool, TrialFunction
from rayapp.cluster.local import LocalCluster
from rayapp.cluster.ray_cluster import RayCluster
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.training.worker import Worker

__all__ = [
    "Capacity",
    "Cluster",
    "Devices",
    "Failure",
    "Fitter",
    "Pool",
    "TrialFunction",
    "Worker",
    "connect",
    "this_machine",
]


def connect(
    log_folder: str | None,
    local: bool,
    note: Callable[[str], None],
    settings: Settings | None = None,
    runs: int = 0,
    batch_size: int = 1,
) -> AbstractContextManager[Cluster]:
    """Return this process if `local`, or else Ray, which is started or joined only when there is work for it.

    Every node must be able to write to `log_folder`; work that only reads passes None. `runs` is the most runs
    that will train at once, for which an embedded Ray takes GPUs. No run has more workers than `batch_size`.
    """
    settings = settings or Settings()
    if local:
        return nullcontext(LocalCluster(settings))
    return RayCluster(settings, log_folder, note, runs, batch_size)
