"""`eval perplexity`: how well models predict files of text."""

from typing import Any

from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, evaluate, inspect_models, listed
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import Perplexity
from rayapp.recipe.loading import load_section
from rayapp.runs.results import Scores


def eval_perplexity(
    models: Paths,
    path: Paths,
    *,
    output: PathLike | None = None,
    workers: int | str = "auto",
    accelerator: str = "auto",
    local: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> list[Scores]:
    """Score each model: a run's folder, a model's folder or a hub name.

    `options` are the keys of a recipe's `evaluate.perplexity`, such as `stride=512`.
    """
    cluster = load_section(Cluster, {"workers": workers, "accelerator": accelerator})
    settings = load_section(Perplexity, {"path": listed(path), **options})
    with command() as progress:
        inspected = inspect_models(models, trust_remote_code, progress)
        return evaluate(inspected, PerplexityTask(settings, inspected), cluster, local, progress, output)
