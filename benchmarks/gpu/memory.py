"""The peak that `rayapp plan` traces, beside the most that torch's allocator had handed out."""

import functools
from typing import Any

import rayapp
from benchmarks.gpu.bench import Bench, Check, Result, Settings
from benchmarks.gpu.experts import mixture

_ALLOWED = 0.1
# The trace is of eager code. `train` takes it that compiled blocks keep at least this share of it.
_LEAST_COMPILED = 0.5


def memory(bench: Bench, result: Result, name: str, settings: Settings, compiled: bool) -> None:
    """At the micro-batch that rayapp chooses, so this also shows that it fits."""
    compiled = compiled and bench.compiles
    settings = bench.large(name, steps=2) | {"train.compile": compiled} | settings
    traced, rows, warnings = bench.worker.call(_plan, bench.recipe(settings))
    result.lines += warnings
    chosen = {"train.micro_batch_size": rows, "cluster.memory_check": False}  # Or it would trace again.
    run = bench.train(settings | chosen, watch="memory")
    measured = run.peak_tensor_bytes
    result.report(
        f"micro-batch {rows}: traced {traced / 2**20:,.1f} MiB, measured {measured / 2**20:,.1f}, "
        f"ratio {traced / measured:.2f}",
        micro_batch_size=rows,
        traced_bytes=traced,
        measured_bytes=measured,
    )
    result.problems += run.warnings
    result.require(traced >= (1 - _ALLOWED) * measured, f"The plan is over {_ALLOWED:.0%} too low.")
    result.require(
        traced <= measured * (1 / _LEAST_COMPILED if compiled else 1 + _ALLOWED), "The plan is too high."
    )


def experts(bench: Bench, result: Result) -> None:
    architecture = mixture(bench.workload("llama").architecture, "qwen3_moe") | {"num_hidden_layers": 4}
    settings = {"model.architecture": architecture, "train.precision": "bfloat16"}
    memory(bench, result, "llama", settings, compiled=False)


def _plan(recipe: dict[str, Any]) -> tuple[int, int, list[str]]:
    plan = rayapp.plan(recipe, local=True)
    return plan.memory_per_worker, plan.micro_batch_size, plan.warnings


_SELECTIVE = {"train.activation_checkpointing": "selective"}
CHECKS: dict[str, Check] = {
    "gpt2": functools.partial(memory, name="gpt2", settings={}, compiled=False),
    "llama": functools.partial(memory, name="llama", settings={}, compiled=False),
    "selective": functools.partial(memory, name="llama", settings=_SELECTIVE, compiled=True),
    "experts": experts,
}
