"""`eval squad`: exact match and F1 on SQuAD's questions."""

from typing import Any

from rayapp.evaluation.squad import SquadTask
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, evaluate, inspect_models
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import Squad
from rayapp.recipe.loading import load_section
from rayapp.runs.results import Scores


def eval_squad(
    models: Paths,
    path: PathLike,
    *,
    output: PathLike | None = None,
    workers: int | str = "auto",
    accelerator: str = "auto",
    local: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> list[Scores]:
    """Score each model: a run's folder, a model's folder or a hub name.

    `options` are the keys of a recipe's `evaluate.squad`, such as `questions=100`.
    """
    cluster = load_section(Cluster, {"workers": workers, "accelerator": accelerator})
    with command() as progress:
        task = SquadTask(load_section(Squad, {"path": path, **options}))
        return evaluate(
            inspect_models(models, trust_remote_code, progress), task, cluster, local, progress, output
        )
