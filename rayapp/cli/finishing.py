"""The commands for a trained model: eval, quantize and export."""

import re
from typing import Annotated, Any

import typer

import rayapp
from rayapp.cli.options import FilesAfterSource, Local, Model, Trust, say
from rayapp.errors import UserError
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import table

app = typer.Typer()
evaluations = typer.Typer(help="Measure models, and compare them.", no_args_is_help=True)
app.add_typer(evaluations, name="eval")

Models = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL...", help="Runs, RUN@STEP, models' folders or hub names.")
]
ScoresFolder = Annotated[str | None, typer.Option("--output", "-o", help="A folder for scores.json.")]
NewFolder = Annotated[str, typer.Option("--output", "-o", help="The folder to make.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model in that folder.")]
Workers = Annotated[int | None, typer.Option(help="Default: one for each GPU, or else for each node.")]
Accelerator = Annotated[str, typer.Option(help="auto, cpu or gpu.")]
Precision = Annotated[str | None, typer.Option(help="Default: bfloat16 on a GPU, float32 on a CPU.")]
BatchSize = Annotated[int | None, typer.Option(help="Default: 32.")]


def _given(context: typer.Context, *left_out: str) -> dict[str, Any]:
    """The command's arguments that have a value. They are named as the Python function's are."""
    return {key: value for key, value in context.params.items() if value is not None and key not in left_out}


@evaluations.command()
def squad(
    context: typer.Context,
    path: Annotated[
        str, typer.Option("--source", "-s", "--dataset_path", metavar="FILE", help="SQuAD v1.1 or v2.0.")
    ],
    models: Models = None,
    questions: Annotated[
        int | None, typer.Option("--questions", "-n", "--n_samples", help="Only the first N. 0 or -1 is all.")
    ] = None,
    config: Annotated[
        str | None,
        typer.Option("--config", "-c", "--config_path", help="Golden Stick's YAML, in place of MODEL."),
    ] = None,
    output: ScoresFolder = None,
    first_question_only: Annotated[
        bool | None, typer.Option("--first-question-only", help="Only each passage's first.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(help=r"With {context}, {question} and {title}. \n is a new line.")
    ] = None,
    shots: Annotated[int | None, typer.Option(help="Answered examples before each question.")] = None,
    shots_from: Annotated[
        str | None, typer.Option(metavar="FILE", help="The file to draw shots from.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: 48.")] = None,
    sequence_length: Annotated[
        int | None, typer.Option(help="Tokens of prompt and answer. Default: up to 4,096.")
    ] = None,
    do_sample: Annotated[bool | None, typer.Option(help="Default: greedy.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    batch_size: BatchSize = None,
    precision: Precision = None,
    workers: Workers = None,
    accelerator: Accelerator = "auto",
    local: Local = False,
    trust_remote_code: Trust = False,
) -> None:
    """Exact match and F1 on SQuAD's questions."""
    if bool(models) == bool(config):
        raise UserError("Name the models, or give a config with -c, and not both.")
    options = _given(context, "models", "config", "output", "local", "trust_remote_code")
    if template:
        options["template"] = template.replace(r"\n", "\n")
    if not config:
        results = rayapp.eval_squad(
            models or [], output=output, local=local, trust_remote_code=trust_remote_code, **options
        )
        say(table(*score_rows(results)))
        return
    from rayapp.compat.golden_stick import closing_lines, evaluate_config

    where: dict[str, Any] = {key: options.pop(key) for key in ("workers", "accelerator") if key in options}
    results = evaluate_config(config, options, where, local, trust_remote_code, output)
    say(table(*score_rows(results)))
    say(closing_lines(results[0].scores))


@evaluations.command(cls=FilesAfterSource)
def perplexity(
    context: typer.Context,
    path: Annotated[
        list[str], typer.Option("--source", "-s", metavar="FILE...", help="Files, folders or globs of text.")
    ],
    models: Models = None,
    output: ScoresFolder = None,
    column: Annotated[str | None, typer.Option(help="The column with the text. Default: text.")] = None,
    sequence_length: Annotated[int | None, typer.Option(help="Window size. Default: up to 1,024.")] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens between windows. Default: a window.")] = None,
    batch_size: BatchSize = None,
    precision: Precision = None,
    workers: Workers = None,
    accelerator: Accelerator = "auto",
    local: Local = False,
    trust_remote_code: Trust = False,
) -> None:
    """Loss, perplexity and bits per byte on files of text."""
    if not models:
        raise UserError("Name the models before -s, which takes every file that follows it.")
    say(table(*score_rows(rayapp.eval_perplexity(**_given(context)))))


@evaluations.command()
def tasks(
    context: typer.Context,
    models: Models,
    tasks: Annotated[str, typer.Option(metavar="NAMES", help="As in hellaswag,arc_easy. Or task files.")],
    shots: Annotated[
        int | None, typer.Option(help="Answered examples before each item. Default: the task's.")
    ] = None,
    items: Annotated[int | None, typer.Option("--items", "-n", help="Only each task's first N.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="The tasks' data. Default: the hub's.")
    ] = None,
    output: ScoresFolder = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Let tasks run what the model writes.")
    ] = False,
    sequence_length: Annotated[int | None, typer.Option(help="Default: the model's context.")] = None,
    precision: Precision = None,
    workers: Workers = None,
    accelerator: Accelerator = "auto",
    local: Local = False,
    trust_remote_code: Trust = False,
) -> None:
    """Standard benchmarks, as lm-evaluation-harness scores them."""
    say(table(*score_rows(rayapp.eval_tasks(**_given(context)))))


@app.command(cls=FilesAfterSource)
def quantize(
    context: typer.Context,
    model: Model,
    output: NewFolder,
    bits: Annotated[int, typer.Option(help="8 or 4.")] = 8,
    group_size: Annotated[
        int | None, typer.Option(help="Weights that share a scale, or 0 for a whole channel. Default: 32.")
    ] = None,
    calibration: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Text on which GPTQ chooses the rounding.")
    ] = None,
    calibration_tokens: Annotated[int | None, typer.Option(help="Default: 32,768.")] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Layers to leave in float, such as down_proj. Repeat, or use commas."),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option("--source", "-s", metavar="FILE...", help="Text to compare the perplexity on."),
    ] = None,
    overwrite: Overwrite = False,
    local: Local = False,
    trust_remote_code: Trust = False,
) -> None:
    """Copy a model with its weights in 8 or 4 bits."""
    layers = [name.strip() for names in skip or () for name in names.split(",")]
    made = rayapp.quantize(**_given(context, "skip"), skip=layers)
    sizes = {
        "all weights": (made.size_before, made.size_after),
        f"{made.layers:,} quantized layers, from 16 bits": (made.layers_size_16_bit, made.layers_size),
    }
    rows = [
        [name, f"{old / 1e6:,.2f}", f"{new / 1e6:,.2f}", f"{new / old:.1%}"]
        for name, (old, new) in sizes.items()
    ]
    say(table(["MB", "before", "after", "share"], rows))
    if made.perplexity:
        say("\n" + table(*score_rows(made.perplexity)))
    say(f"The quantized model is in {made.folder}")


@app.command()
def export(
    context: typer.Context,
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, RUN@STEP, RUN@best, a model's folder or a hub name.")
    ],
    output: NewFolder,
    step: Annotated[int | None, typer.Option(help="A checkpoint's step. Default: the last.")] = None,
    average: Annotated[
        list[str] | None, typer.Option(metavar="STEPS", help="Average these checkpoints, as in 40,50,60.")
    ] = None,
    format: Annotated[str, typer.Option(help="huggingface, gguf or mlflow.")] = "huggingface",
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16, float16, auto for the base's, or q8_0 for gguf.")
    ] = None,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a model with its card, to take elsewhere."""
    steps = [step.strip() for some in average or () for step in some.split(",")]
    if wrong := [step for step in steps if not re.fullmatch("[0-9]{1,18}", step)]:
        raise UserError(
            f"--average takes steps with commas between them, as in 40,50,60, and not {wrong[0]!r:.40}."
        )
    folder = rayapp.export(**_given(context, "average"), average=list(map(int, steps)) or None)
    say(f"The model is in {folder}")
