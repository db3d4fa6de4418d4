"""Runs a function on a few CPU workers, without Ray, and gives it trainers that step on random tokens."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rayapp.data.order.batches import Batch, worker_slice
from rayapp.models.build import silence_transformers
from rayapp.models.config import load_config
from rayapp.recipe import Recipe, load_recipe
from rayapp.training.group import WorkerGroup, join
from rayapp.training.layout import ParallelLayout
from rayapp.training.setup import set_up
from rayapp.training.trainer import StepTotals, Trainer

VOCABULARY = 128


def on_workers(count: int, work: Callable[[WorkerGroup], None]) -> None:
    spawn = multiprocessing.get_context("spawn")
    port = spawn.SimpleQueue()
    processes = [spawn.Process(target=_work, args=(rank, count, port, work)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A worker failed.")


def _work(rank: int, count: int, port: Any, work: Callable[[WorkerGroup], None]) -> None:
    def broadcast(value: Any) -> Any:
        for _ in range(0 if rank else count - 1):
            port.put(value)
        return port.get() if rank else value

    silence_transformers()
    torch.set_num_threads(1)
    with join(rank, count, torch.device("cpu"), "127.0.0.1", broadcast, always=True) as group:
        work(group)


def recipe_for(architecture: dict[str, Any], length: int, overrides: dict[str, Any]) -> Recipe:
    content = {
        "model": {"architecture": {"vocab_size": VOCABULARY} | architecture},
        "data": {"sequence_length": length, "sources": {"unused": "demo:docs"}},
        "train": {"batch_size": 2, "optimizer": "adamw", "precision": "float32"},
    }
    return load_recipe(content, overrides)


def trainer_for(recipe: Recipe, group: WorkerGroup) -> Trainer:
    group = group.laid_out(ParallelLayout.of(recipe.cluster, group.size, group.size))
    return set_up(
        recipe, load_config(recipe), None, group, recipe.train.max_batch_size, None, lambda _: None
    ).trainer


def take_step(trainer: Trainer, recipe: Recipe, step: int) -> StepTotals:
    rows, length, data = recipe.train.max_batch_size, recipe.data.sequence_length, trainer.group.data
    own = worker_slice(rows, data.rank, data.size)
    ids = np.random.default_rng(step).integers(3, VOCABULARY, size=(rows, length))[own.start : own.stop]
    batch = Batch(
        own.start, ids, np.broadcast_to(np.arange(length) > 0, ids.shape), np.full(len(ids), length)
    )
    return trainer.step(step, batch, 1e-3, list)
