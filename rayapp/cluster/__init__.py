"""Everything Ray, behind a few verbs: connect, map, fit and stream. `--local` has the same verbs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rayapp.cluster.interface import Cluster, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.recipe import Recipe

__all__ = ["Cluster", "Worker", "connect"]


@contextmanager
def connect(recipe: Recipe, log_folder: str, local: bool, note: Callable[[str], None]) -> Iterator[Cluster]:
    """Nothing is started until there is work for it. `note` tells the user what is waited for."""
    if local:
        yield LocalCluster(recipe.cluster)
        return
    from rayapp.cluster.on_ray import RayCluster

    with RayCluster(recipe, log_folder, note) as cluster:
        yield cluster
