"""`eval tasks`: standard benchmarks, as lm-evaluation-harness scores them."""

from typing import Any

from rayapp.evaluation.harness.task import HarnessTask
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, evaluate, inspect_models, listed
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import Tasks
from rayapp.recipe.loading import load_section
from rayapp.runs.results import Scores


def eval_tasks(
    models: Paths,
    tasks: Paths,
    *,
    output: PathLike | None = None,
    workers: int | str = "auto",
    accelerator: str = "auto",
    local: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> list[Scores]:
    """Score each model on lm-eval's `tasks`, given as a list or with commas between them.

    `options` are the keys of a recipe's `evaluate.tasks`, such as `shots=5`, `items=100` or `data="benchmarks"`.
    """
    cluster = load_section(Cluster, {"workers": workers, "accelerator": accelerator})
    names = tasks if isinstance(tasks, str) else listed(tasks)
    settings = load_section(Tasks, {"names": names, **options})
    with command() as progress:
        task = HarnessTask(settings)
        return evaluate(
            inspect_models(models, trust_remote_code, progress), task, cluster, local, progress, output
        )
