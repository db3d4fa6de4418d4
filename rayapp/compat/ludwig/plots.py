"""`visualize`: draws learning curves from runs' training_statistics.json."""

from argparse import Namespace
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayapp import storage
from rayapp.compat.ludwig.outputs import safe_name
from rayapp.errors import UserError
from rayapp.recipe.section import suggestion
from rayapp.tabular.config.features import COMBINED
from rayapp.tabular.console import Console

_METRICS = ("loss", "accuracy", "hits_at_k", "edit_distance")
_LINES = {"training": "-", "validation": "--"}


def visualize(options: Namespace, console: Console) -> None:
    if (kind := options.visualization) != "learning_curves":
        raise UserError(f"The visualization {kind} is not supported yet, only learning_curves.")
    files, names = options.training_statistics, options.model_names
    if not files:
        raise UserError("learning_curves needs --training_statistics FILE...")
    if len(names) > len(files):
        raise UserError(f"--model_names has {len(names)} names for {len(files)} files.")
    names = [*names, *(f"run {number + 1}" * (len(files) > 1) for number in range(len(names), len(files)))]
    runs = list(zip(names, map(_read, files), strict=True))
    outputs = list(dict.fromkeys(output for _, run in runs for output in run["training"]))
    if chosen := options.output_feature_name:
        if chosen not in outputs:
            raise UserError(f"These statistics have no output {chosen!r}.{suggestion(chosen, outputs)}")
        outputs = [chosen]
    for output in outputs:
        for metric in _METRICS[:1] if output == COMBINED else _METRICS:
            if any(metric in run["training"].get(output, ()) for _, run in runs):
                name = f"{safe_name(f'learning_curves_{output}')}_{metric}.{options.file_format}"
                uri = storage.join(storage.lasting(options.output_directory), name)
                # A $ in a user's name would begin a formula.
                with matplotlib.rc_context({"text.parse_math": False}), storage.atomic_writer(uri) as file:
                    learning_curves(runs, output, metric).savefig(file, format=options.file_format, dpi=150)
                console.note(f"Wrote {uri}")


def learning_curves(runs: list[tuple[str, dict[str, Any]]], output: str, metric: str) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, labels = figure.subplots(), []
    for number, (name, run) in enumerate(runs):
        for split, style in _LINES.items():
            if curve := run[split].get(output, {}).get(metric):
                marker = "." if len(curve) < 30 else ""
                axes.plot(range(1, len(curve) + 1), curve, style, color=f"C{number}", marker=marker)
                labels.append(f"{name} {split}".strip())
    axes.set(title=f"Learning curves: {output}", xlabel="epoch", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(axes.get_lines(), labels)
    return figure


def _curves(metrics: dict[str, Any]) -> dict[str, list[float]]:
    return {metric: list(map(float, metrics[metric])) for metric in _METRICS if metric in metrics}


def _read(path: str) -> dict[str, Any]:
    if not storage.exists(path):
        raise UserError(f"--training_statistics: there is no file {path}.")
    try:
        content = storage.read_json(path)
        splits = {"training": content["training"], "validation": content.get("validation") or {}}
        return {split: {name: _curves(own) for name, own in one.items()} for split, one in splits.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path} is not a run's training_statistics.json.") from None
