"""What a worker reports of itself. Plain values, so that a driver without torch can read them."""

import platform
from dataclasses import dataclass, field
from importlib import metadata

_PACKAGES = ("rayapp", "ray", "torch", "transformers", "tokenizers", "peft")


@dataclass
class WorkerReport:
    """A figure is None if it could not be measured."""

    node: str = ""
    host: str = ""
    device: str = ""
    """As torch names it."""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    """With those of the driver, CUDA and NCCL on a GPU."""
    compiles: bool | None = None
    storage_write_rate: float | None = None
    """Bytes a second, as are the other rates."""
    storage_read_rate: float | None = None
    flops: float | None = None
    """Of a large matrix product: in bfloat16 on a GPU that has it, and otherwise in float32."""
    peak_flops: float | None = None
    """By the data sheet."""
    loss_gap: float | None = None
    """The largest, between steps in bfloat16 on the device and in float32 on the CPU."""
    all_reduce_rate: float | None = None
    """Bus bandwidth over all workers, as nccl-tests defines it."""
    node_all_reduce_rate: float | None = None
    """Within its node."""
    link_all_reduce_rate: float | None = None
    """Of its node together with the better of two neighbours."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        where = f"{self.host} at {self.node}" if self.node else self.host
        return where if self.device in ("", "cpu") else f"{where}, {self.device}"


def package_versions() -> dict[str, str]:
    """Of those that are installed. A job's working folder holds rayapp without installing it."""
    found = {
        name: next((one.version for one in metadata.distributions(name=name)), None) for name in _PACKAGES
    }
    return {"python": platform.python_version()} | {
        name: version for name, version in found.items() if version
    }
