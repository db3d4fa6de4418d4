"""The `cluster` section."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError, field_validator

from rayapp.recipe.section import Paths, Section


class Cluster(Section):
    workers: PositiveInt | Literal["auto"] | tuple[PositiveInt, PositiveInt] = "auto"
    """A number, or `[min, max]` for an elastic run. `auto` is one for each GPU or, without GPUs, each node."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """What to train on. `auto` takes GPUs if the cluster has or can add any."""
    parallelism: Literal["ddp", "fsdp", "hybrid", "auto"] = "ddp"
    """`ddp` copies the model to each worker, `fsdp` shards it over all, `hybrid` within each node. `auto` picks a layout."""
    tensor_parallel: PositiveInt = 1
    """The workers of one node that divide each linear layer among them."""
    context_parallel: PositiveInt = 1
    """The workers that divide the tokens of each row among them."""
    expert_parallel: PositiveInt = 1
    """The workers that divide each layer's experts among them."""
    offload: bool = False
    """Keep the optimizer's state in host memory, and not on the GPU."""
    devices: list[NonNegativeInt] | None = None
    """This machine's GPUs to use, such as `[1, 3]`. Default: the least used. Not on a running cluster."""
    gpu_memory_limit: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of its GPU's memory that a worker may take."""
    max_failures: NonNegativeInt = 5
    """The failures that are retried without a new checkpoint between them. Lost nodes do not count."""
    hang_seconds: Annotated[float, Field(ge=5, allow_inf_nan=False)] | None = 45
    """The least time without progress after which workers count as hung. Slow steps get longer. `null`: never."""
    memory_check: bool = True
    """`false` starts a run even if it seems far too large for the memory."""
    cache_gb: NonNegativeFloat | Literal["auto"] = "auto"
    """The disk that each node may fill with tokens from a bucket. `auto` is half of what is free, and 0 is none."""

    @field_validator("workers", mode="before")
    @classmethod
    def _count_or_range(cls, workers: Any) -> Any:
        ends = workers if isinstance(workers, list | tuple) else [workers, workers]
        whole = len(ends) == 2 and all(type(end) is int for end in ends)
        if workers != "auto" and not (whole and 0 < ends[0] <= ends[1]):
            raise ValueError(f"must be 'auto', a whole number above 0, or [min, max], not {workers!r}.")
        return workers

    @field_validator("cache_gb", mode="wrap")
    @classmethod
    def _gigabytes(cls, size: Any, parse: Callable[[Any], Any]) -> Any:
        if not isinstance(size, bool):
            with suppress(ValidationError):
                return parse(size)
        raise ValueError(f"must be 'auto', a number of gigabytes, or 0 for no cache, not {size!r}.")

    @field_validator("devices", mode="before", json_schema_input_type=Paths | None)
    @classmethod
    def _distinct_gpus(cls, devices: Any) -> Any:
        if isinstance(devices, int | str):  # As CUDA_VISIBLE_DEVICES writes them.
            devices = str(devices).split(",")
        if isinstance(devices, list) and not 0 < len(set(map(str, devices))) == len(devices):
            raise ValueError(f"name each GPU once, by its number in nvidia-smi, not {devices!r}.")
        return devices

    def _conflicts(self) -> Iterator[str]:
        if self.devices and self.accelerator == "cpu":
            yield "'devices' names GPUs, but 'accelerator' is cpu."
        if self.devices and self.fewest_workers > len(self.devices):
            yield f"{self.fewest_workers} workers need a GPU each, but 'devices' names fewer."
        if self.most_workers is not None and self.most_workers < self.fewest_workers:
            given = " and ".join(f"{key}={degree}" for key, degree in self.degrees.items() if degree > 1)
            near = " or ".join(map(str, filter(None, [self.most_workers, self.fewest_workers])))
            yield f"with {given}, workers come in groups of {self.group_size}. 'workers' counts them all, so make it {near}."

    @property
    def degrees(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in ("tensor_parallel", "context_parallel", "expert_parallel")}

    @property
    def row_workers(self) -> int:
        """The workers that take the same rows."""
        return self.tensor_parallel * self.context_parallel

    @property
    def group_size(self) -> int:
        """Workers come and go in such groups. Expert workers need none of their own, as each takes other tokens."""
        return math.lcm(self.row_workers, self.expert_parallel)

    def undivided(self) -> "Cluster":
        """For evaluations, where each worker has a model of its own."""
        return self.model_copy(update=dict.fromkeys(self.degrees, 1))

    def whole_groups(self, workers: int) -> int:
        """The most of these workers that make whole groups, and at least one group."""
        return max(1, workers // self.group_size) * self.group_size

    @property
    def fewest_workers(self) -> int:
        fewest = self.workers[0] if isinstance(self.workers, tuple) else self.workers
        return self.group_size if fewest == "auto" else fewest + -fewest % self.group_size

    @property
    def most_workers(self) -> int | None:
        """None for `auto`, which depends on the cluster."""
        most = self.workers[1] if isinstance(self.workers, tuple) else self.workers
        return None if most == "auto" else most - most % self.group_size
