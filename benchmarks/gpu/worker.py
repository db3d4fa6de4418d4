"""A process for all that touches the device, so that a crash, a hang or a CUDA error costs only one check."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")

# More than the workspaces of cuBLAS and cuDNN, which stay.
_MOST_HELD_BYTES = 1 << 30


class WorkerFailed(Exception):
    """The traceback is in the log."""


class _Reply(NamedTuple):
    value: Any
    error: str | None = None


class Worker:
    """It lasts from call to call, so that imports and compiled graphs are paid for once."""

    def __init__(self, log: Path, limit_seconds: float) -> None:
        self._log, self._limit_seconds = log, limit_seconds
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Value:
        """The device's memory is free again when it returns."""
        self._pool = self._pool or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _begin, (self._log,)
        )
        try:
            reply = self._pool.submit(_answer, self._limit_seconds, function, arguments, options).result()
            if reply.error:  # After a CUDA error, an orderly exit may hang.
                self._pool.submit(os._exit, 1)
            if reply.error or self._pool.submit(_free_memory).result() > _MOST_HELD_BYTES:
                self.close()
        except BrokenProcessPool:
            self.close()
            raise WorkerFailed(f"Its process crashed, or ran for over {self._limit_seconds:g} s.") from None
        if reply.error:
            raise WorkerFailed(reply.error)
        return reply.value

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _begin(log: Path) -> None:
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _answer(
    limit_seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> _Reply:
    faulthandler.dump_traceback_later(limit_seconds, exit=True)
    try:
        return _Reply(function(*arguments, **options))
    except Exception as error:
        traceback.print_exc()
        return _Reply(None, f"{type(error).__name__}: {str(error).strip():.400}")
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()


def _free_memory() -> int:
    """Returns the bytes of the GPU that are still held."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
