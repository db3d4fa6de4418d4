"""Where the time of a warm step goes."""

import functools
from collections import defaultdict

from benchmarks.gpu.bench import Bench, Check, Result
from benchmarks.gpu.observing import Span
from benchmarks.gpu.racing import WARM_UP_STEPS

_STEPS, _PRINTED, _STORED = 3, 15, 100


def profile(bench: Bench, result: Result, name: str) -> None:
    run = bench.train(bench.large(name, WARM_UP_STEPS + _STEPS), watch="kernels", warm_up=WARM_UP_STEPS)
    result.problems += run.warnings
    if not run.kernels:
        result.problems.append("The profiler saw no kernel. It needs CUPTI, and the right to use it.")
        return
    total, seconds = sum(run.step_seconds[WARM_UP_STEPS:]), seconds_by_kernel(run.kernels)
    idle, top = 1 - sum(seconds.values()) / total, sorted(seconds, key=lambda kernel: -seconds[kernel])
    result.report(
        f"a step takes {1e3 * total / _STEPS:,.1f} ms, and the device is idle for {idle:.1%} of it",
        description=run.description,
        step_seconds=total / _STEPS,
        idle_share=idle,
        kernel_seconds_per_step={kernel: seconds[kernel] / _STEPS for kernel in top[:_STORED]},
    )
    for kernel in top[:_PRINTED]:
        result.report(
            f"{seconds[kernel] / total:6.1%} {1e3 * seconds[kernel] / _STEPS:8.1f} ms  {kernel:.90}"
        )


def seconds_by_kernel(spans: list[Span]) -> dict[str, float]:
    """Where they overlap, the one that began first gets the time. So the sum is the time in which any ran."""
    seconds: dict[str, float] = defaultdict(float)
    busy_until = -float("inf")
    for name, start, end in sorted(spans, key=lambda span: (span.start, -span.end)):
        if end > busy_until:
            seconds[name] += end - max(start, busy_until)
            busy_until = end
    return seconds


CHECKS: dict[str, Check] = {name: functools.partial(profile, name=name) for name in ("gpt2", "llama")}
