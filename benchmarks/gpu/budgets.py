"""What saves memory or time at a small cost in exactness: QLoRA, 8-bit moments, offload and float8."""

import functools
from importlib.util import find_spec
from statistics import median

from benchmarks.gpu.bench import EXACT, Bench, Check, Result, Settings
from benchmarks.gpu.comparing import BFLOAT16, FLOAT32, Tolerance, check_fast, compare, train_fast
from benchmarks.gpu.observing import Run
from benchmarks.gpu.racing import WARM_UP_STEPS
from benchmarks.gpu.tuning import tuning_settings

# float8 keeps 4 bits.
FLOAT8 = Tolerance(0.05, 0.15)
_ADAMW: Settings = {"train.optimizer": "adamw"}


def qlora(bench: Bench, result: Result, kind: str) -> None:
    """Beside the same quantized model in float32 on the CPU, whose kernels are others."""
    if _installed(result, "peft", "bitsandbytes"):
        settings = tuning_settings(bench, "sft") | {"model.lora": True, "model.quantization": kind}
        run = train_fast(
            bench, result, settings | {"cluster.parallelism": "fsdp", "train.activation_checkpointing": True}
        )
        compare(bench, result, run, settings | {"cluster.accelerator": "cpu"}, BFLOAT16)


def eight_bit_moments(bench: Bench, result: Result) -> None:
    if _installed(result, "bitsandbytes"):
        check_fast(bench, result, _ADAMW, {"train.optimizer": "adamw8bit"})


def offload(bench: Bench, result: Result) -> None:
    """With Muon and AdamW, under FSDP, and through a checkpoint."""
    settings = EXACT | {"cluster.offload": True, "cluster.parallelism": "fsdp", "train.checkpoint_every": 10}
    compare(bench, result, bench.train(settings, save=True), {}, FLOAT32)


def float8(bench: Bench, result: Result) -> None:
    if _has_float8(bench, result):
        run = bench.train(bench.fast | {"train.precision": "float8"}, watch="operators")
        result.problems += run.warnings
        result.require(
            bench.toy or any("scaled_mm" in name for name in run.operators), "No product ran in float8."
        )
        compare(bench, result, run, {}, FLOAT8)


def float8_speed(bench: Bench, result: Result) -> None:
    """The Llama of the races, by turns in bfloat16 and in float8."""
    if not _has_float8(bench, result):
        return
    settings = bench.large("llama", WARM_UP_STEPS + bench.timed_steps)
    runs: dict[str, list[Run]] = {"bfloat16": [], "float8": []}
    for _ in range(2):
        for precision, done in runs.items():
            done.append(bench.train(settings | {"train.precision": precision}))
    plain, rounded = (
        median(one for run in done for one in run.step_seconds[WARM_UP_STEPS:]) for done in runs.values()
    )
    result.report(f"float8 is {plain / rounded:.2f} times as fast as bfloat16", float8_ratio=plain / rounded)


def _has_float8(bench: Bench, result: Result) -> bool:
    if not (bench.toy or bench.worker.call(_capability) >= (8, 9)):
        result.skipped = True
        result.report(f"the {bench.card} has no float8")
    return not result.skipped and _installed(result, "torchao")


def _capability() -> tuple[int, int]:
    import torch

    return torch.cuda.get_device_capability()


def _installed(result: Result, *packages: str) -> bool:
    if absent := [name for name in packages if not find_spec(name)]:
        result.skipped = True
        result.report(f"not installed: pip install {' '.join(absent)}")
    return not absent


CHECKS: dict[str, Check] = {
    "nf4": functools.partial(qlora, kind="nf4"),
    "int8": functools.partial(qlora, kind="int8"),
    "adamw8bit": eight_bit_moments,
    "offload": offload,
    "float8": float8,
    "float8-speed": float8_speed,
}
