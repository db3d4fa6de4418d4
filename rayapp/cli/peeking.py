"""`rayapp peek`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import rayapp
from rayapp.cli.options import Local, Overrides, Recipe, say
from rayapp.errors import UserError
from rayapp.reporting.text import highlighted, printable

if TYPE_CHECKING:
    from rayapp.pipeline.dropped import DroppedDocument
    from rayapp.pipeline.peek import Peek

_CHARACTERS_SHOWN = 600


class OptionalRule(TyperCommand):
    """Lets `--dropped` stand without a rule, which typer cannot express."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--dropped" in args:
            place = args.index("--dropped")
            following = "".join(args[place + 1 : place + 2])
            # What follows may also be an option, an override or the recipe.
            if (
                not following
                or following.startswith("-")
                or "=" in following
                or following.endswith((".yaml", ".yml"))
                or "/" in following
            ):
                args = [*args[:place], "--dropped=", *args[place + 1 :]]
        return super().parse_args(ctx, args)


def peek(
    recipe: Recipe,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(help="Counted from 1. Default: 1.")] = None,
    spikes: Annotated[
        bool, typer.Option("--spikes", help="Show the steps whose loss or gradient stood out most.")
    ] = False,
    dropped: Annotated[
        str | None, typer.Option(metavar="[RULE]", help="Show documents that each rule drops, or one rule.")
    ] = None,
    count: Annotated[int, typer.Option(help="How many steps --spikes shows, or documents of each rule.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print token ids too, as JSON.")] = False,
    local: Local = False,
) -> None:
    """Show the text of a step, with its files and lines."""
    if spikes and step is not None:
        raise UserError("Give --step or --spikes, not both.")
    if dropped is not None:
        if spikes or step is not None:
            raise UserError("--dropped shows documents that no step has, so it takes no --step or --spikes.")
        documents = rayapp.peek_dropped(
            recipe, overrides or (), rule=dropped or None, count=count, local=local
        )
        return print(json.dumps(list(map(asdict, documents)))) if as_json else _show_dropped(documents)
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


def _show_dropped(documents: list["DroppedDocument"]) -> None:
    if not documents:
        say("No document is dropped.")
    for one in documents:
        more = f" […] ({len(one.text):,} characters)" * (len(one.text) > _CHARACTERS_SHOWN)
        say(
            f"--- {one.source}, {one.rule}: {one.origin}: {one.cause}\n{one.text[:_CHARACTERS_SHOWN]}{more}\n"
        )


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
