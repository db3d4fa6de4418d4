"""What each of two CPU workers holds, as a share of what one worker holds alone."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.layouts.workers import on_workers, recipe_for, take_step, trainer_for
from benchmarks.memory import EXPERTS, LLAMA, HeapPeak
from rayapp.models.state_dict import local
from rayapp.training.group import WorkerGroup

LENGTH = 1024
MIXTURE = LLAMA | EXPERTS | {"model_type": "qwen3_moe"}


def main(options: argparse.Namespace) -> None:
    on_workers(2, _measure)


def _measure(group: WorkerGroup) -> None:
    def report(what: str, own: int, alone: int) -> None:
        most = max(group.all_gather_int(own))
        if group.rank == 0:
            print(f"{what}: {most / 1e6:,.0f} of {alone / 1e6:,.0f} MB, {most / alone:.1%}")

    for kind, architecture in (("tensor", LLAMA), ("expert", MIXTURE)):
        divided, whole = (
            _state(architecture, {f"cluster.{kind}_parallel": 2}, one) for one in (group, WorkerGroup())
        )
        names = [name for name, tensor in divided.items() if group.kind_of(tensor) == kind]
        for what, chosen in (("the divided", names), ("all", list(whole))):
            sizes = (_bytes(state[name] for name in chosen) for state in (divided, whole))
            report(f"{kind} parallel, {what} weights and state", *sizes)
    for checkpointing in (False, True):
        overrides = {"cluster.context_parallel": 2, "train.activation_checkpointing": checkpointing}
        sizes = (_activations(overrides, one) for one in (group, WorkerGroup()))
        report(f"context parallel, activations{' with checkpointing' * checkpointing}", *sizes)


def _state(architecture: dict[str, Any], overrides: dict[str, Any], group: WorkerGroup) -> dict[str, Tensor]:
    trainer = trainer_for(recipe := recipe_for(architecture, 32, overrides), group)
    take_step(trainer, recipe, 1)
    return trainer.state()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor).untyped_storage().nbytes() for tensor in tensors)


def _activations(overrides: dict[str, Any], group: WorkerGroup) -> int:
    """How much more the heap holds at its peak during the blocks' forward pass than before it."""
    trainer = trainer_for(recipe := recipe_for(LLAMA, LENGTH, overrides), group)
    take_step(trainer, recipe, 1)
    blocks: torch.nn.Module = trainer.objective.model.model
    peaks: list[HeapPeak] = []
    blocks.register_forward_pre_hook(lambda *_: peaks.append(HeapPeak().__enter__()))
    blocks.register_forward_hook(lambda *_: peaks[-1].__exit__(None, None, None))
    take_step(trainer, recipe, 2)
    return peaks[0].bytes
