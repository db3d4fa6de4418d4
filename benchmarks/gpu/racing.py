"""Tokens a second, by turns with transformers.Trainer, on the same model, batches and optimizer.

Each side has a process that lasts through all rounds. In its turn it makes the model anew, and then frees it.
"""

import json
import runpy
import sys
import time
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

from benchmarks.gpu.bench import Bench, Result
from benchmarks.gpu.observing import Run
from benchmarks.gpu.worker import WorkerFailed
from benchmarks.measure import write_recipe
from benchmarks.peer_training import TRAINER, trainer_settings
from rayapp.training.cards import card_named

WARM_UP_STEPS = 2
SHARE_TARGETS, RATIO_TARGET = {"gpt2": 0.45, "llama": 0.5}, 1.3
_MOST_SECONDS, _FEWEST_ROUNDS = 450, 2


def race(bench: Bench, result: Result, name: str) -> None:
    began, workload = time.monotonic(), bench.workload(name)
    settings = bench.large(name, WARM_UP_STEPS + bench.timed_steps)
    peer = _Peer(bench, result, bench.recipe(settings), workload.peer_micro_batch_size)
    runs: list[Run] = []
    try:
        for number in range(1, bench.repeats + 1):
            round_began = time.monotonic()
            runs.append(bench.train(settings))
            # The first round has chosen it. The others need not trace again.
            settings |= {"train.micro_batch_size": runs[0].micro_batch_size, "cluster.memory_check": False}
            peer.take_turn()
            next_end = 2 * time.monotonic() - round_began - began
            if _FEWEST_ROUNDS <= number < bench.repeats and next_end > _MOST_SECONDS:
                result.report(f"stopped after {number} rounds, to end within {_MOST_SECONDS} s")
                break
    finally:
        bench.peer.close()

    last, tokens = runs[-1].steps[-1], workload.rows * workload.length
    result.problems += dict.fromkeys(warning for run in runs for warning in run.warnings)
    losses = runs[-1].curve("loss")
    result.report(f"{runs[-1].description}; loss {losses[0]:.2f} to {losses[-1]:.2f}", losses=losses)
    result.require(min(losses) < losses[0], "The loss does not fall.")
    speed = _report_speed(
        result, "rayapp", tokens, [run.step_seconds for run in runs], last.peak_memory_bytes
    )
    if last.peak_flops_share:
        share = last.peak_flops_share * speed / last.tokens_per_second
        report_target(bench.card, result, "share_of_peak", share, SHARE_TARGETS[name], "{:.1%} of peak")
    if peer.answers:
        seconds = [answer["step_seconds"] for answer in peer.answers]
        ratio = speed / _report_speed(result, "Trainer", tokens, seconds, peer.answers[-1]["peak_bytes"])
        result.report(f"Trainer's micro-batch: {peer.rows}", trainer_micro_batch_size=peer.rows)
        report_target(bench.card, result, "ratio", ratio, RATIO_TARGET, "{:.2f} times Trainer")


class _Peer:
    """If it cannot run, rayapp is still timed."""

    def __init__(self, bench: Bench, result: Result, recipe: dict[str, Any], rows: int) -> None:
        self._bench, self._result, self._recipe, self.rows = bench, result, recipe, rows
        self.answers: list[dict[str, Any]] = []
        self._runs = bool(find_spec("accelerate"))
        if not self._runs:
            result.skipped = True
            result.report("no race, since Trainer needs accelerate: pip install accelerate")

    def take_turn(self) -> None:
        path = write_recipe(self._bench.folder, **self._recipe)
        while self._runs:
            settings = self._bench.worker.call(trainer_settings, path, f"train.micro_batch_size={self.rows}")
            try:
                self.answers.append(self._bench.peer.call(_run_trainer, settings))
                return
            except WorkerFailed as error:
                if "out of memory" in str(error) and self.rows > 1:
                    self.rows, self.answers = self.rows // 2, []
                else:
                    self._runs = False
                    self._result.problems.append(f"Trainer failed: {error}")


def _run_trainer(settings: dict[str, Any]) -> dict[str, Any]:
    import torch
    from transformers import AttentionMaskInterface, AutoModelForCausalLM

    # Trainer sets only torch's newer TF32 flag. Parts of the compiler raise unless the older one agrees.
    torch.backends.cuda.matmul.allow_tf32 = settings["gpu"]
    # Compiled under a torch before 2.14, transformers makes a dense mask, which rules out flash attention.
    # The rows are full, so causal attention without a mask is the same, and the peer is at its best.
    AttentionMaskInterface.register("sdpa", lambda **_: None)
    from_config = AutoModelForCausalLM.from_config

    def on_device(config: Any) -> Any:
        """It is not timed, but on the host it would take longer than the steps."""
        with torch.device("cuda" if settings["gpu"] else "cpu"):
            return from_config(config)

    with (
        patch.object(AutoModelForCausalLM, "from_config", on_device),
        patch.object(sys, "argv", [TRAINER, json.dumps(settings)]),
    ):
        return runpy.run_module(TRAINER)["answer"]


def _report_speed(
    result: Result, side: str, tokens: int, rounds: list[list[float]], peak_bytes: int
) -> float:
    speeds = [tokens / fmean(seconds[WARM_UP_STEPS:]) for seconds in rounds]
    figures = {"tokens_per_second": median(speeds), "step_seconds": rounds, "peak_bytes": peak_bytes}
    each = ", ".join(f"{speed:,.0f}" for speed in speeds)
    result.report(
        f"{side}: {median(speeds):,.0f} tokens/s ({each}), peak memory {peak_bytes / 2**30:.1f} GiB",
        **{side.lower(): figures},
    )
    return median(speeds)


def report_target(card: str | None, result: Result, key: str, value: float, target: float, form: str) -> None:
    """The targets are for an H100. A miss is a result, and no failure."""
    known = card_named(card or "")
    if known and known.name.startswith("H100"):
        met = value >= target
        line = f"{form.format(value)}. Target of {form.format(target)}: {'met' if met else 'MISSED'}"
        result.report(line, **{key: value, f"{key}_target_met": met})
    else:
        result.report(form.format(value), **{key: value})
