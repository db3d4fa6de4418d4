"""The commands of the impossible-languages study."""

import shlex
from typing import Annotated

import typer

from rayapp.cli.options import Local, Overrides, Recipe, say
from rayapp.recipe.languages import PAPER_TOKENIZER
from rayapp.reporting.text import table

app = typer.Typer(help="Perturb a corpus, and compare how models learn it.", no_args_is_help=True)


@app.command()
def perturb(
    language: Annotated[str, typer.Argument(help="Names separated by commas, MODULE:FUNCTION, or all.")],
    split: Annotated[str, typer.Argument(help="100M, 10M, dev or test.")],
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Sentences, CoNLL-U or tagged JSON.")],
    output: Annotated[str, typer.Option("--output", "-o")] = "babylm_data_perturbed",
    tokenizer: str = PAPER_TOKENIZER,
    column: Annotated[
        str, typer.Option(help="The column that holds the text, in files of records.")
    ] = "text",
    local: Local = False,
) -> None:
    """Write a corpus in perturbed languages, as token ids."""
    from rayapp import languages

    languages.perturb(language, split, files, output, tokenizer=tokenizer, column=column, local=local)


@app.command()
def generate(
    context: typer.Context,
    language: str,
    train_set: Annotated[str, typer.Argument(help="100M or 10M.")],
    seed: int,
    weights: Annotated[str, typer.Argument(help="randinit, CROSS, NEST or RAND.")],
    no_positions: Annotated[
        bool, typer.Option("-np", "--no_pos_encodings", help="Train without position embeddings.")
    ] = False,
    data: Annotated[str, typer.Option(help="The output of `perturb`.")] = "babylm_data_perturbed",
    checkpoint_root: str = "babylm_models",
    parenthesis_root: str = "parenthesis_models",
    conf: str = "conf",
) -> None:
    """Write the recipe of one of the paper's runs."""
    from rayapp import languages

    options = {key: value for key, value in context.params.items() if key != "no_positions"}
    path = languages.generate(**options, position_embeddings=not no_positions)
    say(f"To train it:\n  rayapp train {shlex.quote(path)}")


@app.command()
def study(recipe: Recipe, overrides: Overrides = None, local: Local = False) -> None:
    """Train a model for each language and seed, score every checkpoint and draw the curves, or resume that."""
    from rayapp import languages

    result = languages.study(recipe, overrides or (), local=local)
    rows = [
        [
            *(one.language, one.test_language, "yes" if one.position_embeddings else "no", one.measure),
            f"{one.mean[-1]:,.2f}" + (f" ± {one.margin[-1]:,.2f}" if one.margin else ""),
        ]
        for one in result.curves
        if one.steps
    ]
    say(table(["language", "tested on", "positions", "measure", "at the end"], rows))
    say(f"The curves are in {result.folder}/curves.svg and curves.csv")
