"""A run beside the same run in eager float32."""

from typing import NamedTuple

from benchmarks.gpu.bench import LAYERS, Bench, Result, Settings
from benchmarks.gpu.observing import Run


class Tolerance(NamedTuple):
    loss: float
    """In any step."""
    grad_norm: float
    """As a share, in the first step. Optimizers ignore a gradient's scale, so the losses would not show it."""


FLOAT32 = Tolerance(1e-3, 1e-3)
# bfloat16 keeps 8 bits.
BFLOAT16 = Tolerance(0.03, 0.05)
_NO_LEARNING: Settings = {"train.learning_rate": 1e-12}


def check_fast(bench: Bench, result: Result, settings: Settings, only_fast: Settings | None = None) -> Run:
    """In bfloat16 and compiled."""
    run = train_fast(bench, result, settings | (only_fast or {}))
    compare(bench, result, run, settings, BFLOAT16)
    return run


def train_fast(bench: Bench, result: Result, settings: Settings) -> Run:
    """rayapp falls back to slower ways that give the same losses, so this also looks at what ran."""
    run = bench.train(settings | bench.fast, watch="operators")
    result.problems += run.warnings
    if bench.compiles:
        compiled = run.operators["CompiledFunctionBackward"]
        result.report(f"{compiled} compiled backward passes in the last step", compiled_backwards=compiled)
        result.require(compiled >= LAYERS, f"Not all {LAYERS} blocks ran compiled.")
    return run


def compare(bench: Bench, result: Result, run: Run, settings: Settings, allowed: Tolerance) -> None:
    """With the reference of these settings. A resumed run is compared over the steps that it took."""
    reference, skipped = bench.reference(settings), run.steps[0].step - 1
    losses, expected = run.curve("loss"), reference.curve("loss")
    gap = largest_gap(losses, expected[skipped:])
    # However little the reference learns from a text, a run that learns nothing must fail.
    most = min(
        allowed.loss, largest_gap(bench.reference(settings | _NO_LEARNING).curve("loss"), expected) / 5
    )
    norm_gap = abs(run.steps[0].grad_norm / reference.steps[skipped].grad_norm - 1)
    result.report(
        f"loss {losses[0]:.3f} to {losses[-1]:.3f}, largest gap {gap:.1e} of {most:.1e} allowed, "
        f"first gradient's norm off by {norm_gap:.1e}",
        description=run.description,
        losses=losses,
        reference_losses=expected,
        loss_gap=gap,
        allowed_loss_gap=most,
        grad_norm_gap=norm_gap,
    )
    same_batches = run.curve("batch_hash") == reference.curve("batch_hash")[skipped:]
    result.require(same_batches, "It trained on other batches than the reference.")
    result.require(gap < most, "The losses leave the reference's.")
    result.require(
        norm_gap <= allowed.grad_norm, f"The gradient's norm is off by over {allowed.grad_norm:.1%}."
    )


def require_varlen(bench: Bench, result: Result, run: Run) -> None:
    """A CPU has no such kernel. Compiled, it runs rayapp's operator in the same place."""
    if bench.toy and not bench.compiles:
        return
    name = "rayapp::segment_attention" if bench.toy else "torch_attn::_varlen_attn"
    forward, backward = run.operators[name], run.operators[f"{name}_backward"]
    result.report(f"{name}: {forward} calls forward, {backward} backward", varlen_calls=[forward, backward])
    result.require(min(forward, backward) >= LAYERS, f"Not every block ran {name}.")


def largest_gap(values: list[float], others: list[float]) -> float:
    return max(abs(value - other) for value, other in zip(values, others, strict=True))
