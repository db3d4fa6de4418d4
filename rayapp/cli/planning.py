"""The commands `plan` and `check`."""

import json
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import rayapp
from rayapp.cli.options import Local, Overrides, Recipe, say
from rayapp.reporting.curation import HEADER, rule_rows
from rayapp.reporting.text import table

if TYPE_CHECKING:
    from rayapp.pipeline.check import Check
    from rayapp.pipeline.plan import Examples, Plan

app = typer.Typer()

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Gpus = Annotated[str | None, typer.Option(help="Plan for these, such as 64xH100, and not for this machine.")]


@app.command()
def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    gpus: Gpus = None,
    data: Annotated[bool, typer.Option(help="Without data, no input is read.")] = True,
    share_of_peak: Annotated[float, typer.Option(help="The share of peak FLOPs to assume.")] = 0.4,
    as_json: Json = False,
    local: Local = False,
) -> None:
    """Show what a run would consume and need, and whether it fits."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        run = rayapp.plan(
            recipe, overrides or (), local=local, gpus=gpus, data=data, share_of_peak=share_of_peak
        )
    if as_json:
        print(json.dumps(asdict(run)))
        return
    if run.sources:
        _show_sources(run)
    _show_needs(run)
    if run.warnings:
        say("\n" + "\n".join(f"Warning: {warning}" for warning in run.warnings))
    if run.suggestions:
        say("\nIt fits with any of these:")
    elif not run.fits:
        say("\nNone of the settings that were tried fits.")
    for overrides in run.suggestions:
        say(f"  {' '.join(overrides)}")


@app.command()
def check(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="Its storage and cluster.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    local: Local = False,
) -> None:
    """Test every node's software, device, storage and network, and name any that is slow or wrong."""
    if recipe and re.match(r"[\w.]+=", recipe) and not os.path.exists(recipe):
        overrides = [recipe, *(overrides or ())]
        recipe = None
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = rayapp.check(recipe, overrides or (), local=local)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        _show_workers(result)
    if not result.ok:
        raise rayapp.UserError("The check failed.\n" + "\n".join(result.problems))


def _show_workers(result: "Check") -> None:
    def number(value: float | None, unit: float) -> str:
        return "-" if value is None else f"{value / unit:,.3g}"

    rows = [
        [
            one.name,
            one.hardware,
            number(one.flops, 1e12)
            + (f" ({one.flops / one.peak_flops:.0%})" if one.flops and one.peak_flops else ""),
            {True: "yes", False: "no", None: "-"}[one.compiles],
            number(one.loss_gap, 1),
            f"{number(one.storage_write_rate, 1e9)} / {number(one.storage_read_rate, 1e9)}",
            f"{number(one.node_all_reduce_rate, 1e9)} / {number(one.link_all_reduce_rate, 1e9)}",
        ]
        for one in result.workers
    ]
    heads = ["worker", "device", "TFLOP/s", "compiler", "bfloat16 loss gap", "storage GB/s, write / read"]
    say(table([*heads, "all-reduce GB/s, node / link"], rows) + "\n")
    for first in result.workers[:1]:
        say("Versions: " + ", ".join(f"{name} {version}" for name, version in first.versions.items()))
        if first.all_reduce_rate:
            say(f"All-reduce over {len(result.workers):,} workers: {number(first.all_reduce_rate, 1e9)} GB/s")
    for warning in result.warnings:
        say(f"Warning: {warning}")
    if result.ok:
        say("No node is slow or wrong.")


def _show_sources(run: "Plan") -> None:
    rows = [
        [name, f"{one.tokens:,}", f"{one.share:.1%}", f"{one.repeats:,.2f}", f"{one.validation_tokens:,}"]
        for name, one in run.sources.items()
    ]
    say(table(["source", "tokens", "share", "repeats", "validation tokens"], rows) + "\n")
    files = [
        [name, format, f"{listed.count:,}", f"{listed.size:,}"]
        for name, one in run.sources.items()
        for format, listed in one.files.items()
    ]
    if files:
        say(table(["source", "format", "files", "bytes"], files) + "\n")
    for name, curation in ((name, one.curation) for name, one in run.sources.items() if one.curation):
        say(table([f"{name}: rule", *HEADER[1:]], rule_rows(curation)) + "\n")
        if matches := [[file, f"{count:,}"] for file, count in curation.contaminated.items()]:
            say(table([f"{name}: shares words with", "documents"], matches) + "\n")
    if counted := [[name, *_counts(one.examples)] for name, one in run.sources.items() if one.examples]:
        say(table(["examples", "kept", "cut", "dropped", "packing efficiency"], counted) + "\n")


def _counts(examples: "Examples") -> list[str]:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in examples.dropped.items())
    filled = examples.packing_efficiency
    return [f"{examples.kept:,}", f"{examples.cut:,}", dropped or "0", f"{filled:.1%}" if filled else "-"]


def _show_needs(run: "Plan") -> None:
    adapted = f" ({run.trained_parameters:,} trained)" * (run.trained_parameters < run.parameters)
    if run.steps:
        say(f"Training    {run.steps:,} steps, {run.tokens:,} tokens")
    say(f"Model       {run.parameters:,} parameters{adapted}, {run.precision}")
    say(f"Workers     {run.workers:,} on {run.gpu or 'CPU'}, with a micro-batch of {run.micro_batch_size}")
    if run.layout:
        say(f"Layout      {' '.join(run.layout)}: {run.layout_reason}")
    peak, fits = _size(run.memory_per_worker), "fits" if run.fits else "does not fit"
    say(f"Memory      {peak} for each worker, of {_size(run.memory_available)}: it {fits}")
    for part, size in run.memory_by_part.items():
        say(f"  {part:<16}{_size(size):>12}")
    say(f"Checkpoint  {_size(run.checkpoint_size)} each")
    if run.gpu_hours:
        hours = f"{run.gpu_hours:,.1f} GPU-hours, or {run.gpu_hours / run.workers:,.1f} hours"
        say(f"Time        {hours}, at {run.share_of_peak:.0%} of peak")


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
