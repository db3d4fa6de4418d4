"""`rayapp peek`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import rayapp
from rayapp.cli.options import Local, Overrides, Recipe, say
from rayapp.errors import UserError
from rayapp.reporting.text import highlighted, printable

if TYPE_CHECKING:
    from rayapp.pipeline.peek import Peek


def peek(
    recipe: Recipe,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(help="Counted from 1. Default: 1.")] = None,
    spikes: Annotated[
        bool, typer.Option("--spikes", help="Show the steps whose loss or gradient stood out most.")
    ] = False,
    count: Annotated[int, typer.Option(help="How many steps --spikes shows.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print token ids too, as JSON.")] = False,
    local: Local = False,
) -> None:
    """Show the text of a step, with its files and lines."""
    if spikes and step is not None:
        raise UserError("Give --step or --spikes, not both.")
    if spikes:
        worst = rayapp.peek_spikes(recipe, overrides or (), count=count, local=local)
        if as_json:
            print(json.dumps(list(map(asdict, worst))))
        for one in () if as_json else worst:
            loss, norm = (
                "not finite" if value is None else f"{value:.4g}" for value in (one.loss, one.grad_norm)
            )
            _show(f"step {one.step:,}{' (skipped)' * one.skipped}, loss {loss}, gradient norm {norm}", one)
            print()
        return
    step = 1 if step is None else step
    batch = rayapp.peek(recipe, overrides or (), step=step, local=local)
    if as_json:
        print(json.dumps(asdict(batch)))
    else:
        _show(f"step {step:,}", batch)


def _show(title: str, batch: "Peek") -> None:
    say(f"{title}, batch_hash {batch.batch_hash}")
    colour = sys.stdout.isatty()
    for number, row in enumerate(batch.rows, 1):
        more = f" and {len(row.origins) - 4} more" if len(row.origins) > 4 else ""
        say(f"\n--- row {number}, {row.source}: {', '.join(row.origins[:4])}{more}")
        if not row.passages:
            say(row.text)
        for passage in row.passages:
            parts = ((printable(text), trained) for text, trained in passage.parts)
            print(f"[{passage.kind}, {passage.tokens:,} tokens]")
            print("".join(highlighted(text, colour) if trained else text for text, trained in parts))
