"""How long a worker's own forward passes take. A step's time is no guide, as all workers wait for the slowest."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rayapp.runs.activity import current_activity


class ForwardTimer:
    """Hooks pause it around the collectives of DDP and FSDP. A backward pass overlaps them, and is not timed."""

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self._enabled = enabled
        self._on_gpu, self._timing = device.type == "cuda", False
        self._began: Any = None
        self._spans: deque[tuple[Any, Any]] = deque()

    def leave_out_hooks_of(self, module: torch.nn.Module) -> None:
        """Call after the module is wrapped or sharded. The timer starts when the first such module has its weights."""
        module.register_forward_pre_hook(lambda *_: self._pause(), prepend=True)
        module.register_forward_pre_hook(lambda *_: self._resume())

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._timing = self._enabled
        try:
            yield
            self._pause()
        finally:
            self._timing, self._began = False, None
        # A GPU's spans are read once it has got past them, so that nothing waits for it.
        while self._spans and (not self._on_gpu or self._spans[0][1].query()):
            start, end = self._spans.popleft()
            seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start
            current_activity.get().forward_seconds += seconds

    def _resume(self) -> None:
        if self._timing:
            self._began = self._now()

    def _pause(self) -> None:
        if self._began is not None:
            self._spans.append((self._began, self._now()))
            self._began = None

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
