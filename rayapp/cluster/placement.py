"""How many workers to start, and what each reserves. Plain arithmetic on the cluster's resources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rayapp.errors import UserError
from rayapp.recipe.schema import Cluster as Settings

# So that a recipe written for a few workers still runs on a laptop.
EMBEDDED_WORKERS_PER_CORE = 2

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Placement:
    workers: int
    resources: dict[str, float]
    """Of each worker."""


def place(
    settings: Settings, nodes: Sequence[Resources], ceiling: Resources | None, free_cpus: Sequence[int] = ()
) -> Placement:
    """`ceiling` is what an autoscaler could grow the cluster to, empty if it does not say, None if there is none."""

    def per_node(kind: str) -> list[int]:
        return [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1]

    def most(kind: str) -> float:
        return max(sum(per_node(kind)), (ceiling or {}).get(kind, 0))

    kind = (
        "GPU" if settings.accelerator == "gpu" or (settings.accelerator == "auto" and most("GPU")) else "CPU"
    )
    present = per_node(kind)
    # On CPUs, one process with all of a node's cores beats several that must exchange gradients.
    automatic = sum(present) if kind == "GPU" else len(present)
    workers = max(1, automatic) if settings.workers == "auto" else settings.workers
    if workers > most(kind) and ceiling != {}:
        raise too_many(workers, kind, f"the cluster {'can grow to' if ceiling else 'has'} {most(kind):.0f}")
    if kind == "GPU":
        return Placement(workers, {"GPU": 1})
    if sum(free_cpus) >= workers:  # Share a busy cluster, rather than wait for whole nodes.
        present = list(free_cpus)
    fitting = (
        cpus for cpus in range(max(present, default=1), 0, -1) if sum(n // cpus for n in present) >= workers
    )
    return Placement(workers, {"CPU": next(fitting, 1)})


def too_many(workers: int, kind: str, capacity: str) -> UserError:
    remedy = "Lower cluster.workers: the batches stay the same" if workers > 1 else "See cluster.accelerator"
    return UserError(f"cluster.workers: {workers} workers need a {kind} each, but {capacity}. {remedy}.")
