"""A run's model card: its data, scores and recipe, in Markdown."""

import re
from typing import Any

import yaml

from rayapp import storage
from rayapp.data.order.streaming import order_of
from rayapp.recipe import Recipe
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import printable
from rayapp.runs.folder import RunFolder
from rayapp.runs.metrics import read_metrics
from rayapp.runs.results import Scores
from rayapp.runs.step_scores import latest_scores

# These say nothing about the model, and may be private.
_HIDDEN_SECTIONS = {"storage", "cluster", "tracking", "sweep", "evaluate", "quantize"}
_TITLES = {"perplexity": "Perplexity", "squad": "SQuAD", "tasks": "Benchmarks"}


def model_card(run: RunFolder, steps: list[int], scores: dict[str, list[Any]]) -> str:
    """The card for the weights after one step, or for the average of several."""
    recipe, corpus = run.frozen()
    order, base = order_of(recipe, corpus), recipe.model.pretrained
    task = "text-classification" if recipe.train.spec.reward_head else "text-generation"
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "tags": ["rayapp", recipe.train.objective],
    }
    if base and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not _is_a_folder(base, run):
        metadata["base_model"] = base
    origin = f"from {_escaped(base)}" if base else "from scratch"
    origin += f" and taught by {_escaped(recipe.train.teacher)}" if recipe.train.teacher else ""
    rows, repeats = order.rows_by_source(), order.repeats()
    sources = [
        [name, f"{one.train_tokens:,}", f"{rows[name] / order.total_rows:.1%}", f"{repeats[name]:,.2f}"]
        for name, one in order.sources.items()
    ]
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_escaped(run.name)}",
        f"Trained with rayapp {origin}, with the objective `{recipe.train.objective}`. "
        + _which_weights(run, steps, order.steps),
        f"## Data\n\nShares and repeats are of all {order.steps:,} steps.",
        _table(["source", "tokens", "share", "repeats"], sources),
        "## Scores",
        _held_out(run, steps[0]) if len(steps) == 1 else "The average has not been scored.",
    ]
    if "tasks" not in scores:
        for scored in (one for one in latest_scores(run) if [one.step] == steps and one.scores):
            scores = scores | {"tasks": [Scores(f"step {scored.step:,}", scored.scores, {}, {})]}
    for name, results in scores.items():
        parts += [f"### {_TITLES.get(name) or _escaped(name)}", _table(*score_rows(results))]
    return "\n\n".join([*parts, "## Recipe", _recipe(recipe)]) + "\n"


def listed_steps(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]:,}"
    return f"steps {', '.join(map(str, steps[:-1]))} and {steps[-1]}"  # Further commas would mislead.


def _which_weights(run: RunFolder, steps: list[int], length: int) -> str:
    what = "These are the weights" if len(steps) == 1 else "This is the average of the weights"
    result = run.result()
    best = ", which had the best validation" if result and steps == [result.best_step] else ""
    early = f" The run stopped early, after step {result.steps:,}." if result and result.stopped_early else ""
    return f"{what} after {listed_steps(steps)} of {length:,}{best}.{early}"


def _is_a_folder(name: str, run: RunFolder) -> bool:
    beside = storage.join(run.storage_root, name.rpartition("/")[2], "run.json")
    return storage.exists(name) or storage.exists(beside)


def _held_out(run: RunFolder, step: int) -> str:
    if (result := run.result()) and step == result.model_step:
        losses, others = result.validation_loss_by_source, result.validation_metrics
    else:
        record = next((one for one in read_metrics(run) if one["step"] == step), {})
        losses, others = record.get("validation_loss_by_source", {}), {}
    if not losses:
        return "No held-out data was scored at this step."
    metrics = {f"loss on {name}": loss for name, loss in losses.items()} | others
    return _table(["held out", "value"], [[name, f"{value:.4f}"] for name, value in metrics.items()])


def _recipe(recipe: Recipe) -> str:
    content = _without_secrets(recipe.model_dump(exclude=_HIDDEN_SECTIONS))
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _without_secrets(value: Any) -> Any:
    """Remove passwords and signatures from URLs."""
    if isinstance(value, dict):
        return {key: _without_secrets(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    if isinstance(value, str) and "://" in value:
        return re.sub(r"(?<=://)[^/]*@|\?(?=[\w-]+(=|&|$)).*", "", value)
    return value


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [list(map(_escaped, header)), ["---"] * len(header), *(list(map(_escaped, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    line = " ".join(printable(_without_secrets(text)).split())
    return re.sub(r"[\\`*\[\]<>|&$~#]|\b_|_\b", r"\\\g<0>", line)
