"""Setting up a worker's device: kernels, precision, allocator and memory errors."""

import ctypes
import os
import platform
import re
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rayapp.errors import OutOfMemory, UnfitNode, causes
from rayapp.training.cards import Card, card_found

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim(name: str, threads: int | None, gpu_memory_limit: float | None, sharded: bool) -> torch.device:
    """Select the device for this process, and set its threads, allocator and memory limit."""
    device = torch.device(name)
    if threads:
        torch.set_num_threads(threads)
    if device.type == "cpu":
        _tune_allocator(sharded)
        # oneDNN keeps a kernel for each shape, 1,024 by default. With micro-batches of any length, memory creeps up.
        for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(capacity, "64")
        return device
    if not torch.cuda.is_available():
        raise UnfitNode(
            f"A worker was given a GPU, but its torch {torch.__version__} cannot use it. Install a CUDA "
            "build that suits the driver, or set cluster.accelerator=cpu."
        )
    require_kernels(device)
    torch.cuda.set_device(device)
    torch.cuda.empty_cache()  # An earlier attempt may have run in this process.
    torch.cuda.set_per_process_memory_fraction(gpu_memory_limit or 1.0, device)
    torch.cuda.reset_peak_memory_stats(device)
    return device


def require_kernels(device: torch.device) -> None:
    """Refuse a torch without kernels for this GPU. Its error would look like a GPU fault, and be retried."""
    if device.type != "cuda":
        return
    major, minor = capability = torch.cuda.get_device_capability(device)
    built = torch.cuda.get_arch_list()
    parsed = [found for name in built if (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)(\w?)", name))]

    def serves(kind: str, own: tuple[int, int], suffix: str) -> bool:
        """Machine code runs on later cards of its generation, and PTX on all later ones."""
        if suffix == "a":
            return own == capability
        return own <= capability and (own[0] == major or (kind == "compute" and not suffix))

    if parsed and not any(serves(one[1], (int(one[2]), int(one[3])), one[4]) for one in parsed):
        raise UnfitNode(
            f"The {torch.cuda.get_device_name(device)} of {socket.gethostname()} is sm_{major}{minor}, and torch "
            f"{torch.__version__} was built only for {', '.join(built)}. Install a build of torch for this card."
        )


def choose_kernels(dtype: torch.dtype, steady_shapes: bool) -> None:
    """A run in bfloat16 may use TF32 for what autocast leaves in float32. A run in float32 is exact."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = dtype != torch.float32
    # cuDNN's attention is the fastest, but makes a plan for every new shape.
    torch.backends.cuda.enable_cudnn_sdp(steady_shapes)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where it is native: emulated, it is slower than float32."""
    if precision != "auto":
        return torch.float32 if precision == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return card_found(properties.name, properties.total_memory, properties.major)


def ran_out_of_memory(error: BaseException) -> bool:
    """NCCL, cuBLAS and the CPU's allocator each have their own words for it."""
    said = isinstance(error, RuntimeError) and re.search(
        "out of memory|ALLOC_FAILED|can't allocate memory", str(error)
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


@contextmanager
def memory_errors_explained(rows: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if any(map(ran_out_of_memory, causes(error))):
            raise OutOfMemory(rows) from None
        raise


def _tune_allocator(sharded: bool) -> None:
    """glibc returns each micro-batch's activations to the kernel, and the next one faults them in again.

    So keep them, except under FSDP, where the holes left by gathered blocks would outgrow the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20 if sharded else 32 << 20)
