"""Everything Ray, behind a few verbs: connect, map, fit, search and stream. `--local` has the same verbs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rayapp.cluster.interface import Cluster, Failure, Fitter, Job, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.recipe import Recipe

__all__ = ["Cluster", "Failure", "Fitter", "Job", "Worker", "connect"]


@contextmanager
def connect(
    recipe: Recipe, log_folder: str, local: bool, note: Callable[[str], None], runs: int = 0
) -> Iterator[Cluster]:
    """Nothing is started until there is work for it. `note` tells the user what is waited for.

    `runs` is the most that will be trained at once, for which an embedded Ray takes GPUs.
    """
    if local:
        yield LocalCluster(recipe.cluster)
        return
    from rayapp.cluster.on_ray import RayCluster

    with RayCluster(recipe, log_folder, note, runs) as cluster:
        yield cluster
