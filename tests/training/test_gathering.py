"""In bfloat16, FSDP holds only a few blocks' rounded weights at a time, and keeps float32 gradients."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rayapp
from rayapp.training.optimizer import Optimizer
from rayapp.training.trainer import Trainer
from tests.helpers import LLAMA, metrics

WIDE = LLAMA | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12}
BLOCK_BYTES = 2 * 128 * (4 * 128 + 3 * 512)


class RoundedBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        for one in tree_leaves((args, output)):
            if type(one) in (torch.Tensor, torch.nn.Parameter) and one.dtype == torch.bfloat16:
                self.storages.add(one.untyped_storage())
        self.peak = max(self.peak, sum(one.nbytes() for one in self.storages))
        return output


def test_no_rounded_copy_of_the_whole_model_is_kept(recipe, monkeypatch):
    def measured(trainer, *arguments):
        with RoundedBytes() as rounded:
            totals = step(trainer, *arguments)
        blocks.append(rounded.peak / BLOCK_BYTES)
        return totals

    def updating(optimizer, rate):
        types.update(one.dtype for weight in optimizer._names for one in (weight, weight.grad))
        update(optimizer, rate)

    step, update, blocks, types = Trainer.step, Optimizer.step, [], set()
    monkeypatch.setattr(Trainer, "step", measured)
    monkeypatch.setattr(Optimizer, "step", updating)
    train = {"steps": 1, "batch_size": 1, "precision": "bfloat16", "optimizer": "adamw", "eval_rows": 1}
    overrides = {"model.architecture": WIDE, "data.sequence_length": 8, "train": train}
    sharded, whole = (
        metrics(
            rayapp.train(recipe, overrides | {"name": kind, "cluster.parallelism": kind}, local=True).folder
        )[0]
        for kind in ("fsdp", "ddp")
    )
    assert blocks[0] < 6 < 12 < blocks[1]
    assert types == {torch.float32}
    assert (sharded["loss"], sharded["grad_norm"]) == pytest.approx(
        (whole["loss"], whole["grad_norm"]), rel=0.01
    )
