"""Which of this machine's GPUs to take, when no cluster hands them out."""

import os
from contextlib import suppress
from typing import NamedTuple

import psutil
import pynvml

from rayapp.cluster.interface import Capacity
from rayapp.errors import UserError
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.training.cards import Card, card_found

# More than a driver or a desktop takes.
_BUSY_BYTES = 2 << 30


class Gpu(NamedTuple):
    name: str
    """Its number in nvidia-smi, or the name of a MIG slice."""
    used_bytes: int


def visible_gpus() -> list[Gpu]:
    """List the GPUs in the order of CUDA_VISIBLE_DEVICES. Unlike CUDA, NVML takes no memory on them."""
    by_uuid = _installed_gpus()
    if not by_uuid or (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(by_uuid.values())
    visible = []
    for entry in map(str.strip, listed.split(",")):
        matches = [
            gpu
            for uuid, gpu in by_uuid.items()
            if entry == gpu.name or (len(entry) > 4 and uuid.startswith(entry))
        ]
        if not matches and not entry.startswith("MIG-"):
            break  # As CUDA does.
        visible.append(matches[0] if matches else Gpu(entry, 0))
    return visible


def _installed_gpus() -> dict[str, Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # No NVIDIA driver.
        return {}
    try:
        gpus = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle, used = pynvml.nvmlDeviceGetHandleByIndex(index), 0
            with suppress(pynvml.NVMLError):  # Unknown for MIG, and for memory shared with the CPU.
                used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            gpus[pynvml.nvmlDeviceGetUUID(handle)] = Gpu(str(index), used)
        return gpus
    finally:
        pynvml.nvmlShutdown()


def card_of(gpu: Gpu) -> Card | None:
    """Return None for a MIG slice, and for memory that is shared with the CPU."""
    pynvml.nvmlInit()
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu.name))
        # CUDA's total leaves out what the driver reserves.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return card_found(pynvml.nvmlDeviceGetName(handle), memory.total - memory.reserved, major)
    except (pynvml.NVMLError, ValueError):
        return None
    finally:
        pynvml.nvmlShutdown()


def this_machine(settings: Settings) -> Capacity:
    memory = psutil.virtual_memory().total
    if not (gpus := least_used_first(settings, visible_gpus())):
        return Capacity("CPU", settings.fewest_workers, settings.fewest_workers, None, memory)
    workers = min(len(gpus), settings.most_workers or len(gpus))
    return Capacity("GPU", workers, len(gpus), card_of(gpus[0]), memory)


def least_used_first(settings: Settings, visible: list[Gpu]) -> list[Gpu]:
    """Sort the GPUs that the recipe allows by their used memory."""
    if settings.accelerator == "cpu":
        return []
    named = [str(number) for number in settings.devices or ()]
    if unknown := [name for name in named if name not in [gpu.name for gpu in visible]]:
        there = f"it may use {', '.join(gpu.name for gpu in visible)}" if visible else "it sees none"
        raise UserError(f"cluster.devices: this process has no GPU {unknown[0]}; {there}.")
    return sorted((gpu for gpu in visible if not named or gpu.name in named), key=lambda gpu: gpu.used_bytes)


def choose_gpus(settings: Settings, visible: list[Gpu]) -> list[Gpu]:
    """Take the idle or named GPUs, up to `cluster.workers`. Busy ones are added only to reach its minimum."""
    allowed = least_used_first(settings, visible)
    idle = [gpu for gpu in allowed if settings.devices or gpu.used_bytes <= _BUSY_BYTES]
    if allowed and not idle and settings.workers == "auto":
        usage = ", ".join(f"GPU {gpu.name}: {gpu.used_bytes / 2**30:.1f} GiB" for gpu in allowed)
        raise UserError(
            f"Every GPU is in use ({usage}). To share one, set cluster.workers=1 or name it in cluster.devices."
        )
    return allowed[: max(settings.fewest_workers, len(idle))][: settings.most_workers]


def threads_for(kind: str, per_worker: int, workers_on_node: int) -> int:
    real_cores = max(1, (os.cpu_count() or 1) // workers_on_node)
    return min(real_cores, per_worker if kind == "CPU" else 4)


def number_as_nvml_does() -> None:
    """Make CUDA number the GPUs as nvidia-smi does. Its own order puts the fastest first."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
