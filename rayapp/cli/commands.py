"""Parse arguments, call the verb, print."""

import json
import pkgutil
import shlex
from importlib.metadata import version
from typing import Annotated

import typer

import rayapp
from rayapp import storage
from rayapp.cli import finishing, generating, languages, peeking, planning, watching
from rayapp.cli.options import Local, Overrides, Recipe, say
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import headline, table

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(planning.app)
app.add_typer(watching.app)
app.add_typer(generating.app)
app.add_typer(finishing.app)
app.add_typer(languages.app, name="languages")

_MOST_PROBLEMS = 50
_OTHER_TOOLS = {
    "megatron": "Write token files as Megatron's preprocess_data.py does.",
    "colossal": "Prepare data as ColossalChat's scripts do.",
    "ludwig": "Train and use declarative models as Ludwig's commands do.",
}
_WITH_OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rayapp {version('rayapp')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """From text files to a trained language model, on Ray."""


@app.command()
def init(
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help="Files, folders, globs or URIs.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="RECIPE", help="It must not exist yet.")
    ] = "recipe.yaml",
) -> None:
    """Look at some data, and write a short recipe that trains on it."""
    say(storage.read_bytes(rayapp.init(*files, output=output)).decode())
    say(f"Wrote {output}. To train it:\n  rayapp train {shlex.quote(output)}")


@app.command()
def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    print(json.dumps(rayapp.schema(), indent=2))


@app.command()
def train(recipe: Recipe, overrides: Overrides = None, local: Local = False) -> None:
    """Tokenize what is missing, train or resume, and export the model."""
    result = rayapp.train(recipe, overrides or (), local=local)
    amount = f"{result.steps:,} steps on {result.tokens:,} tokens"
    say(f"Trained for {amount}. The model is in {result.folder}/model")
    if losses := result.validation_loss_by_source:
        say(table(["source", "held-out loss"], [[name, f"{loss:.3f}"] for name, loss in losses.items()]))
    if metrics := headline(result.validation_metrics):
        say(f"Held out:{metrics}")
    for name, results in result.scores.items():
        header, rows = score_rows(results)
        say("\n" + table([name, *header[1:]], rows))


@app.command()
def sweep(recipe: Recipe, overrides: Overrides = None, local: Local = False) -> None:
    """Search for the best values of some keys, or resume the search."""
    result = rayapp.sweep(recipe, overrides or (), local=local)
    say(f"The report is in {result.folder}/report.html. To train the best recipe:")
    say(f"  rayapp train {shlex.quote(result.best_recipe)}")


@app.command()
def scaling(recipe: Recipe, overrides: Overrides = None, local: Local = False) -> None:
    """Train a ladder of sizes and lengths, fit scaling laws, and write the recipe for a budget."""
    result = rayapp.scaling(recipe, overrides or (), local=local)
    say(f"The fits are drawn in {result.folder}/scaling.svg. To train the recipe for the budget:")
    say(f"  rayapp train {shlex.quote(result.best_recipe)}")


@app.command()
def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Folders of runs or sweeps, or a storage.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Default: report.html, in the folder if only one is named."),
    ] = None,
) -> None:
    """Write one self-contained page about runs or sweeps."""
    say(f"Wrote {rayapp.report(*runs, output=output)}")


@app.command()
def verify(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of a run, a sweep or a model.")],
) -> None:
    """Check every stored file against its checksum, and change nothing."""
    found = rayapp.verify(run)
    for warning in found.warnings:
        say(f"Warning: {warning}")
    if not found.ok:
        shown, more = found.problems[:_MOST_PROBLEMS], len(found.problems) - _MOST_PROBLEMS
        remedy = "Running the command that made it again repairs what can be repaired, and says what to do otherwise."
        raise rayapp.UserError("\n".join([*shown, *[f"And {more:,} more."] * (more > 0), remedy]))
    say(f"No damage found in {run}.")


@app.command()
def prepare(recipe: Recipe, overrides: Overrides = None, local: Local = False) -> None:
    """Tokenize the recipe's sources into shards."""
    rows = [
        [name, *(f"{count:,}" for count in (one.tokens, one.documents, one.shards, one.skipped_records))]
        for name, one in rayapp.prepare(recipe, overrides or (), local=local).items()
    ]
    say(table(["source", "tokens", "documents", "shards", "skipped"], rows))


@app.command()
def curate(
    recipe: Recipe,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="It gets kept/ and dropped/.")],
    overrides: Overrides = None,
    format: Annotated[str, typer.Option(help="jsonl or parquet.")] = "jsonl",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what other rules wrote there.")
    ] = False,
    local: Local = False,
) -> None:
    """Write the records that the recipe's rules keep, and those that they drop, for other tools."""
    sources = rayapp.curate(
        recipe, overrides or (), output=output, format=format, overwrite=overwrite, local=local
    )
    rows = [
        [name, *(f"{count:,}" for count in (one.kept, sum(one.dropped.values()), one.skipped_records))]
        for name, one in sources.items()
    ]
    say(table(["source", "kept", "dropped", "skipped"], rows))
    say(f"The records are in {storage.lasting(output)}")


app.command(cls=peeking.OptionalRule)(peeking.peek)


def _run_other_tool(context: typer.Context) -> None:
    """Hand the arguments to `main` in the tool's package, which has a parser of its own."""
    pkgutil.resolve_name(f"rayapp.compat.{context.info_name}.arguments:main")(context.args)


for _name, _summary in _OTHER_TOOLS.items():
    app.command(_name, help=_summary, add_help_option=False, context_settings=_WITH_OWN_FLAGS)(
        _run_other_tool
    )
