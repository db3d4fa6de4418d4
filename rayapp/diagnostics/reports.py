"""One worker's test results, as plain values that a driver without torch can read."""

import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

_PACKAGES = ("rayapp", "ray", "torch", "transformers", "tokenizers", "peft")


@dataclass
class WorkerReport:
    """A metric is None if it could not be measured. Rates are in bytes a second."""

    node: str = ""
    host: str = ""
    device: str = ""
    """torch's name for it, such as cuda:0."""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    """Python's and the packages' versions and, on a GPU, those of the driver, CUDA and NCCL."""
    compiles: bool | None = None
    storage_write_rate: float | None = None
    storage_read_rate: float | None = None
    flops: float | None = None
    """The speed of a large matrix product: in bfloat16 on a GPU that has it, and otherwise in float32."""
    peak_flops: float | None = None
    """The speed on the card's data sheet."""
    loss_gap: float | None = None
    """The largest difference between the losses in bfloat16 on the device and in float32 on the CPU."""
    all_reduce_rate: float | None = None
    """Bus bandwidth over all workers, as nccl-tests defines it."""
    node_all_reduce_rate: float | None = None
    """The same within its node."""
    link_all_reduce_rate: float | None = None
    """The same between its node and the faster of two neighbours."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        where = f"{self.host} at {self.node}" if self.node else self.host
        return where if self.device in ("", "cpu") else f"{where}, {self.device}"


def package_versions() -> dict[str, str]:
    """Leaves out packages that are not installed, such as rayapp when it comes in a job's working folder."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
