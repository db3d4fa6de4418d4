"""Everything Ray, behind a few verbs: connect, map, fit, search and stream. `--local` has the same verbs."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rayapp.cluster.devices import this_machine
from rayapp.cluster.interface import Capacity, Cluster, Devices, Failure, Fitter, Job, Pool, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.recipe import Recipe
from rayapp.recipe.schema import Cluster as Settings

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


def connect(
    recipe: Recipe, log_folder: str, local: bool, note: Callable[[str], None], runs: int = 0
) -> AbstractContextManager[Cluster]:
    return connect_with(recipe.cluster, recipe.train.batch_size, log_folder, local, note, runs)


def connect_to_map(folder: str, local: bool, note: Callable[[str], None]) -> AbstractContextManager[Cluster]:
    """For work outside any recipe, whose nodes all write to the folder."""
    return connect_with(Settings(), 1, folder, local, note, runs=0)


@contextmanager
def connect_with(
    settings: Settings, batch_size: int, log_folder: str, local: bool, note: Callable[[str], None], runs: int
) -> Iterator[Cluster]:
    """Nothing is started until there is work for it. `note` tells the user what is waited for.

    `runs` is the most that will be trained at once, for which an embedded Ray takes GPUs.
    """
    if local:
        yield LocalCluster(settings)
        return
    from rayapp.cluster.on_ray import RayCluster

    with RayCluster(settings, batch_size, log_folder, note, runs) as cluster:
        yield cluster


@contextmanager
def connect_pool(settings: Settings, local: bool, note: Callable[[str], None]) -> Iterator[Pool]:
    """For work that only reads, and so needs no storage that the nodes share."""
    if local:
        yield LocalCluster(settings)
        return
    from rayapp.cluster.on_ray import RayCluster

    with (
        tempfile.TemporaryDirectory(prefix="rayapp-", ignore_cleanup_errors=True) as logs,
        RayCluster(settings, 1, logs, note, runs=1) as cluster,
    ):
        yield cluster
