"""Everything Ray, behind a few verbs: connect, map, fit and stream. `--local` has the same verbs."""

from collections.abc import Iterator
from contextlib import contextmanager

from rayapp.cluster.interface import Cluster, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.recipe.schema import Cluster as Settings

__all__ = ["Cluster", "Worker", "connect"]


@contextmanager
def connect(settings: Settings, log_folder: str, local: bool) -> Iterator[Cluster]:
    """Nothing is started until there is work for it."""
    if local:
        yield LocalCluster(settings)
        return
    from rayapp.cluster.on_ray import RayCluster

    with RayCluster(settings, log_folder) as cluster:
        yield cluster
