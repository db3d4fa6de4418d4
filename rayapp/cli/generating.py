"""The command `generate`: one prompt, a chat, or all the prompts of some files."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rayapp
from rayapp.cli.finishing import Precision, Workers
from rayapp.cli.options import Local, Model, Trust, say
from rayapp.errors import UserError

if TYPE_CHECKING:
    from rayapp.pipeline.generate import Writer

app = typer.Typer()
_KEYS = ("n", "max_new_tokens", "temperature", "top_p", "seed", "chat", "system", "keep", "min_reward")
_ONLY_FOR_FILES = (
    *("overrides", "output", "n", "tool", "reward", "reward_model", "keep", "min_reward"),
    *("config", "batch_size", "precision", "workers", "accelerator", "overwrite"),
)


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Further keys, with --input.")
    ] = None,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text to continue or reply to.")] = "",
    input: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="FILE", help="A file, folder or glob of prompts."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="The folder to fill.")
    ] = None,
    n: Annotated[int | None, typer.Option("-n", help="Completions of each prompt. Default: 1.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: 100.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 always takes the likeliest token. Default: 0.8.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: 0.95.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help=r"End before this text. \n is a new line.")
    ] = None,
    chat: Annotated[bool | None, typer.Option(help="Default: chat if the model has a chat template.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message of a chat.")] = None,
    tool: Annotated[
        list[str] | None, typer.Option(metavar="MODULE:FUNCTION", help="A function that the model may call.")
    ] = None,
    reward: Annotated[
        list[str] | None, typer.Option(metavar="MODULE:FUNCTION", help="A function that scores completions.")
    ] = None,
    reward_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model that scores them.")
    ] = None,
    keep: Annotated[str | None, typer.Option(help="With rewards: best, for SFT, or pairs, for DPO.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Leave out prompts whose best is lower.")] = None,
    config: Annotated[
        str | None, typer.Option("--config", "-c", metavar="FILE", help="Keys, as YAML.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Completions at once on a worker. Default: 64.")
    ] = None,
    precision: Precision = None,
    workers: Workers = None,
    accelerator: Annotated[str | None, typer.Option(help="auto, cpu or gpu.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, in place of resuming.")
    ] = False,
    local: Local = False,
    trust_remote_code: Trust = False,
) -> None:
    """Continue a text with a trained model, chat with it, or complete all the prompts of some files.

    Without --prompt or --input, a chat reads standard input.
    """
    given = {key: one for key, one in context.params.items() if one is not None and one not in ((), [])}
    flags = {
        key: given[key]
        for key in (*_KEYS, "batch_size", "precision", "workers", "accelerator")
        if key in given
    }
    flags |= {"stop": [one.replace(r"\n", "\n") for one in stop]} if stop else {}
    if not input:
        for key in (one for one in _ONLY_FOR_FILES if given.get(one, False) is not False):
            option = "-n" if key == "n" else f"--{key}".replace("_", "-")
            flag = repr(given[key][0]) if key == "overrides" else option
            raise UserError(f"{flag} needs --input FILE and --output DIR. A single prompt follows --prompt.")
        return _one_prompt(model, prompt, trust_remote_code, flags)
    if prompt or not output:
        raise UserError("--input needs --output DIR, and takes no --prompt.")
    from rayapp.recipe.loading import Draft, read_yaml

    flags |= {"tools.functions": tool} if tool else {}
    flags |= {"rewards.model.model": reward_model} if reward_model else {}
    for name in reward or ():  # Overrides know each by its function's name.
        key = f"rewards.{name.rpartition(':')[2]}.function"
        if flags.setdefault(key, name) != name:
            raise UserError(
                f"{flags[key]} and {name} have the same name. Give one as rewards.NAME.function={name}."
            )
    for word in (one for one in overrides or () if "=" not in one):
        raise UserError(
            f"{word!r} is not KEY=VALUE. For several files, repeat --input, or put a glob in quotes."
        )
    keys = Draft("", read_yaml(config, "config", "one key") if config else {})
    options = keys.overridden(flags).overridden(overrides or ()).content
    for key in options.keys() & {"model", "input", "output", "overwrite", "local", "trust_remote_code"}:
        raise UserError(f"{key!r} is an argument of the command, and not a key.")
    rayapp.generate_files(
        model, input, output, overwrite=overwrite, local=local, trust_remote_code=trust_remote_code, **options
    )


def _one_prompt(model: str, prompt: str, trust_remote_code: bool, flags: dict[str, Any]) -> None:
    from rayapp.pipeline.generate import Writer

    writer = Writer(model, trust_remote_code=trust_remote_code, **flags)
    if writer.chats and not prompt:
        _converse(writer)
    else:
        say(("" if writer.chats else prompt) + writer.write(prompt))


def _converse(writer: "Writer") -> None:
    turns = []
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                turns.append({"role": "user", "content": line})
                turns.append({"role": "assistant", "content": writer.write(turns)})
                say(turns[-1]["content"])
