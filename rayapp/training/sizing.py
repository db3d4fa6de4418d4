"""Chooses the layout and the micro-batch size for the workers that an attempt has."""

import math
from dataclasses import replace
from typing import Any

import psutil

from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.training import hardware
from rayapp.training.group import WorkerGroup
from rayapp.training.job import TrainingJob
from rayapp.training.layout import ParallelLayout
from rayapp.training.planning.memory_limits import choose_layout, choose_micro_batch
from rayapp.training.planning.planner import Request
from rayapp.training.planning.target import Target
from rayapp.training.worker import Worker


def fit_to_workers(
    job: TrainingJob, config: Any, worker: Worker, group: WorkerGroup
) -> tuple[Recipe, ParallelLayout, int]:
    """Returns the recipe with what `auto` has picked, its layout, and the micro-batch size. All workers get the same."""
    recipe, reader, found = job.recipe, job.reader, None
    note = worker.post if group.rank == 0 else lambda _: None
    on_node = math.gcd(*group.all_gather_int(worker.workers_on_node))
    if group.size > 1 and on_node % recipe.cluster.tensor_parallel:
        raise UserError(
            f"cluster.tensor_parallel: a group of {recipe.cluster.tensor_parallel} must lie within one node, "
            f"and these workers share nodes in groups of {on_node}."
        )
    card = hardware.card_of(group.device)
    memory = card.memory_bytes if card else psutil.virtual_memory().total // worker.workers_on_node
    target = Target(group.size, on_node, min(group.all_gather_int(memory)), card)
    request = Request(recipe, reader.tokenizer, target, job.max_micro_batch)
    if recipe.cluster.parallelism == "auto":
        own: Any = None if group.rank else choose_layout(request, config.to_dict())
        group.barrier("chosen")
        choice, found = group.broadcast(own)
        note(f"Picked {choice}")
        recipe = choice.applied_to(recipe)
    size = choose_micro_batch(replace(request, recipe=recipe), config.to_dict(), reader.order, note, found)
    group.barrier("sized")
    # All workers run as many micro-batches, whatever their devices.
    return recipe, target.layout(recipe), min(group.all_gather_int(size))
