"""The arguments and options that several commands share."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rayapp.reporting.text import printable

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a run's folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Replace keys of the recipe.")
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, RUN@STEP, RUN@best, a model's folder or a hub name.")
]
Local = Annotated[bool, typer.Option("--local", help="Work in this process, without Ray.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


class FilesAfterSource(TyperCommand):
    """Reads `-s A B`, which a shell's glob gives, as `-s A -s B`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            more = spread[-2:-1] in (["-s"], ["--source"]) and not word.startswith("-")
            spread += ["-s", word] if more else [word]
        return super().parse_args(ctx, spread)


def say(text: str) -> None:
    """Print text with its control characters spelt out."""
    print(printable(text))
