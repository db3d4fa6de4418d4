"""What a device can do, and how to get the most from it."""

import ctypes
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from rayapp.errors import OutOfMemory, UnfitNode, causes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Dense bfloat16 TFLOP/s with float32 sums, by NVIDIA's data sheets. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "A40": 150,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def claim(name: str, threads: int | None, gpu_memory_limit: float | None, sharded: bool) -> torch.device:
    """Makes the named device this process's own."""
    device = torch.device(name)
    if threads:
        torch.set_num_threads(threads)
    if device.type == "cpu":
        _tune_allocator(sharded)
        # oneDNN keeps a kernel for each shape, 1,024 by default. With passes of any length, memory creeps up.
        for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(capacity, "64")
        return device
    if not torch.cuda.is_available():
        raise UnfitNode(
            f"A worker was given a GPU, but its torch {torch.__version__} cannot use it. Install a CUDA "
            "build that suits the driver, or set cluster.accelerator=cpu."
        )
    torch.cuda.set_device(device)
    torch.cuda.empty_cache()  # Of an earlier attempt in this process.
    torch.cuda.set_per_process_memory_fraction(gpu_memory_limit or 1.0, device)
    torch.cuda.reset_peak_memory_stats(device)
    return device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where it is native: emulated, it is slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def memory_bytes(device: torch.device, workers_on_node: int, gpu_memory_limit: float | None) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * (gpu_memory_limit or 1))
    return psutil.virtual_memory().total // workers_on_node


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops(device_name: str) -> float | None:
    words = f" {device_name.replace('-', ' ')} "
    return next((rate * 1e12 for name, rate in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def ran_out_of_memory(error: BaseException) -> bool:
    """NCCL, cuBLAS and the CPU's allocator each have their own words for it."""
    said = isinstance(error, RuntimeError) and re.search(
        "out of memory|ALLOC_FAILED|can't allocate memory", str(error)
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


@contextmanager
def memory_faults_explained(rows: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if any(map(ran_out_of_memory, causes(error))):
            raise OutOfMemory(rows) from None
        raise


def _tune_allocator(sharded: bool) -> None:
    """glibc returns each pass's activations to the kernel, and the next pass faults them in again.

    Under FSDP that is the lesser evil: kept, the holes that gathered blocks leave outgrow the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20 if sharded else 32 << 20)
