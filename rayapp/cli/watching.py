"""`rayapp status`."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from rayapp.cli.options import say

if TYPE_CHECKING:
    from rayapp.pipeline.status import Found

app = typer.Typer()


@app.command()
def status(
    folder: Annotated[
        str,
        typer.Argument(metavar="[RUN or STORAGE]", help="The folder or URI of a run, a sweep or a storage."),
    ] = "runs",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until nothing is running.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="An object, or for a storage a list.")] = False,
) -> None:
    """Show how runs are doing, from their storage alone."""
    from rayapp.pipeline.command import storage_errors_explained
    from rayapp.pipeline.status import StatusReader
    from rayapp.reporting.status_text import describe

    with storage_errors_explained():
        reader = StatusReader(folder)
        if as_json:
            _print_json(reader.follow() if follow else [reader.read()])
        else:
            say(describe(_show_until_ended(reader.follow()) if follow else reader.read()))


def _print_json(updates: Iterable["Found"]) -> None:
    for found in updates:
        print(json.dumps(list(map(asdict, found)) if isinstance(found, list) else asdict(found)), flush=True)


def _show_until_ended(updates: Iterable["Found"]) -> "Found":
    """A terminal is redrawn, and a log gets the lines that have changed. Returns the last status."""
    from rayapp.pipeline.status import any_running, as_list
    from rayapp.reporting.progress import Progress
    from rayapp.reporting.status_text import describe, log_line

    logged: set[str] = set()
    with Progress(sys.stdout) as progress:
        for found in updates:
            if sys.stdout.isatty():
                progress.redraw(describe(found))
            elif any_running(found):
                lines = list(map(log_line, as_list(found)))
                for line in lines:
                    if line not in logged:
                        progress.note(line)
                logged = set(lines)
    return found
