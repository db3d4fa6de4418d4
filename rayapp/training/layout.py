"""How a run's workers divide the model and the rows. Needs no torch."""

import math
from dataclasses import dataclass

from rayapp.recipe.cluster import Cluster


@dataclass(frozen=True)
class ParallelLayout:
    """Ranks count through a tensor group first, then through a context group, and then through the rows."""

    workers: int = 1
    shards: int | None = None
    """The workers over which FSDP shards a weight that is not otherwise divided. None without FSDP."""
    tensor: int = 1
    context: int = 1
    expert: int = 1

    @classmethod
    def of(cls, cluster: Cluster, workers: int, on_node: int) -> "ParallelLayout":
        """With `hybrid`, `on_node` workers share a copy. One worker, as with `--local`, divides nothing."""
        tensor, context, expert = cluster.degrees.values() if workers > 1 else (1, 1, 1)
        # DDP takes no divided weights, so FSDP with one shard averages their gradients.
        unsharded = 1 if tensor * expert > 1 else None
        shards = {"fsdp": workers, "hybrid": on_node}.get(cluster.parallelism, unsharded)
        return cls(workers, shards, tensor, context, expert)

    @property
    def row_workers(self) -> int:
        """The workers that take the same rows."""
        return self.tensor * self.context

    @property
    def data(self) -> int:
        """The number of parts that a step's rows are divided into."""
        return self.workers // self.row_workers

    @property
    def divides_model(self) -> bool:
        return self.row_workers * self.expert > 1

    @property
    def parts(self) -> dict[str, int]:
        """The number of parts of each kind of weight, before FSDP shards them."""
        return {"whole": 1, "tensor": self.tensor, "expert": self.expert}

    def holders(self, kind: str) -> int:
        """The workers that hold one copy of such a weight between them."""
        return math.lcm(self.shards or 1, self.parts[kind])

    def describe(self) -> list[str]:
        degrees = {"tensor": self.tensor, "context": self.context, "expert": self.expert}
        sharded = self.shards and (self.shards > 1 or self.workers == 1)
        return [f"sharded over {self.shards}"] * bool(sharded) + [
            f"{name} parallel over {degree}" for name, degree in degrees.items() if degree > 1
        ]
