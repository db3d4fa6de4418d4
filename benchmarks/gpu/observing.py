"""In the worker: `rayapp.train`, with a clock on its steps and a profiler on the last ones.

torch is imported within the functions, since the parent process names them and has no use for it.
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import rayapp
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.events import Started, StepDone

Watch = Literal["operators", "kernels", "memory"]


class Span(NamedTuple):
    name: str
    start: float
    end: float
    """Both in seconds."""


@dataclass
class Run:
    description: str = ""
    micro_batch_size: int = 0
    warnings: list[str] = field(default_factory=list)
    steps: list[StepDone] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    """From the end of one step to the end of the next, with the device waited for."""
    folder: str = ""
    operators: Counter[str] = field(default_factory=Counter)
    """The calls in the last step."""
    kernels: list[Span] = field(default_factory=list)
    """Of the steps after the warm-up. On a CPU, torch's operators stand in for them."""
    peak_tensor_bytes: int = 0

    def curve(self, key: str) -> list[float]:
        return [step.metrics[key] if key in step.metrics else getattr(step, key) for step in self.steps]


class _LastStepDone(Exception):
    """Ends a run before its checkpoint and export, which take longer than the steps of a large model."""


def train(recipe: dict[str, Any], watch: Watch | None = None, warm_up: int = 0, save: bool = False) -> Run:
    import torch

    checked, run, show = load_recipe(recipe), Run(), Progress.show
    on_gpu, steps, clock = checked.cluster.accelerator == "gpu", checked.train.steps or 0, 0.0
    watched_after = steps - 1 if watch == "operators" else warm_up

    def listen(progress: Progress, event: Any) -> None:
        nonlocal clock
        if on_gpu and isinstance(event, Started | StepDone):
            torch.cuda.synchronize()
        show(progress, event)
        if isinstance(event, str) and event.startswith(("Warning", "Out of memory")):
            run.warnings.append(event)
        elif isinstance(event, Started):
            run.description, run.micro_batch_size = event.description, event.micro_batch_size
            run.steps, run.step_seconds, clock = [], [], time.monotonic()  # It may be a second attempt.
        elif isinstance(event, StepDone):
            run.steps.append(event)
            run.step_seconds.append(time.monotonic() - clock)
            clock += run.step_seconds[-1]
            if watch in ("operators", "kernels") and event.step == watched_after:
                watching.enter_context(_watched(run, watch, on_gpu))
                clock = time.monotonic()
            if event.step == steps:
                watching.close()
                if not save:
                    raise _LastStepDone

    with ExitStack() as watching, patch.object(Progress, "show", listen), suppress(_LastStepDone):
        if watch == "memory":
            watching.enter_context(_watched(run, watch, on_gpu))
        run.folder = rayapp.train(recipe, local=True).folder
    return run


@contextmanager
def _watched(run: Run, watch: Watch, on_gpu: bool) -> Iterator[None]:
    import torch
    from torch.profiler import ProfilerActivity, profile

    if watch == "memory" and on_gpu:
        before = torch.cuda.memory_allocated()
        yield
        run.peak_tensor_bytes = torch.cuda.max_memory_allocated() - before  # Training resets the peak.
        return
    # Recording the host's side too would slow it, and the device would seem more idle than it is.
    of_device = watch == "kernels" and on_gpu
    activity = ProfilerActivity.CUDA if of_device else ProfilerActivity.CPU
    with profile(activities=[activity], profile_memory=watch == "memory") as profiler:
        yield
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if of_device else ("cpu_op",)
    calls = [one for one in events if one.get("cat") in kinds]
    if watch == "memory":
        changes = sorted((one["ts"], one["args"]["Bytes"]) for one in events if one["name"] == "[memory]")
        run.peak_tensor_bytes = max(accumulate(change for _, change in changes))
    elif watch == "operators":
        run.operators = Counter(one["name"] for one in calls)
    else:
        run.kernels = [
            Span(one["name"], one["ts"] / 1e6, (one["ts"] + one["dur"]) / 1e6)
            for one in calls
            if of_device or one["name"].startswith("aten::")
        ]
