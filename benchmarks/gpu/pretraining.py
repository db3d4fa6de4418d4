"""Pretraining in every way that changes how a step runs."""

import functools
import shutil
from pathlib import Path

from benchmarks.gpu.bench import EXACT, Bench, Check, Result, Settings
from benchmarks.gpu.comparing import (
    BFLOAT16,
    FLOAT32,
    check_fast,
    compare,
    largest_gap,
    require_varlen,
    train_fast,
)

_FSDP: Settings = {"cluster.parallelism": "fsdp"}


def float32(bench: Bench, result: Result, settings: Settings) -> None:
    compare(bench, result, bench.train(EXACT | settings), {}, FLOAT32)


def float32_resumed(bench: Bench, result: Result) -> None:
    """Begun under FSDP, and resumed without."""
    settings = EXACT | _halfway_checkpoint("float32")
    _undo_second_half(bench.train(settings | _FSDP, save=True).folder)
    run = bench.train(settings)
    result.require(run.steps[0].step > 1, "It began afresh.")
    compare(bench, result, run, {}, FLOAT32)


def bfloat16(bench: Bench, result: Result) -> None:
    check_fast(bench, result, {})


def bfloat16_resumed(bench: Bench, result: Result) -> None:
    """Begun without FSDP, and resumed under it."""
    settings = _halfway_checkpoint("bfloat16")
    _undo_second_half(bench.train(settings | bench.fast, save=True).folder)
    run = train_fast(bench, result, settings | _FSDP)
    result.require(run.steps[0].step > 1, "It began afresh.")
    compare(bench, result, run, {}, BFLOAT16)


def checkpointing(bench: Bench, result: Result, kind: bool | str) -> None:
    check_fast(bench, result, {}, {"train.activation_checkpointing": kind})


def from_export(bench: Bench, result: Result) -> None:
    """With AdamW, FSDP and activation checkpointing, as a large pretrained model is trained."""
    settings = bench.from_base_model | {"seed": 1, "train.optimizer": "adamw", "train.learning_rate": 3e-4}
    check_fast(bench, result, settings, _FSDP | {"train.activation_checkpointing": True})


def documents_apart(bench: Bench, result: Result) -> None:
    """A leak between documents may move the loss less than the tolerance, so a run that leaks is the measure."""
    path = bench.write_records("passages", [{"text": text} for text in bench.passages])
    settings = bench.from_base_model | {
        "data.sources.text.path": path,
        "data.reset_position_ids": True,
        "data.eod_mask_loss": True,
    }
    apart = settings | {"data.reset_attention_mask": True}
    run = train_fast(bench, result, apart)
    masked = apart | {"model.attention": "sdpa"}  # So that the reference shares no code with the segments.
    compare(bench, result, run, masked, BFLOAT16)
    reference = bench.reference(masked)
    require_varlen(bench, result, run)
    gap, leak = (
        largest_gap(one.curve("loss"), reference.curve("loss")) for one in (run, bench.reference(settings))
    )
    result.report(f"with attention across documents the gap is {leak:.1e}", leaking_loss_gap=leak)
    result.require(gap < leak / 2, "It is not clearly nearer to the reference than a run that leaks.")


def _halfway_checkpoint(name: str) -> Settings:
    return {"name": f"resumed-{name}", "train.checkpoint_every": 10}


def _undo_second_half(run_folder: str) -> None:
    shutil.rmtree(max(Path(run_folder, "checkpoints").glob("step-*")))
    Path(run_folder, "summary.json").unlink()


CHECKS: dict[str, Check] = {
    "cpu": functools.partial(float32, settings={"cluster.accelerator": "cpu"}),
    "fsdp": functools.partial(float32, settings=_FSDP),
    "resumed": float32_resumed,
    "bfloat16": bfloat16,
    "bfloat16-resumed": bfloat16_resumed,
    "checkpointing": functools.partial(checkpointing, kind=True),
    "selective": functools.partial(checkpointing, kind="selective"),
    "exported": from_export,
    "documents": documents_apart,
}
