"""The traced peak beside the tensors of a real step. `benchmarks.memory` does so with processes and the heap."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rayapp
from rayapp.training.trainer import Trainer
from tests.helpers import GPT_OSS, LLAMA, MIXTRAL

DEEP = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 192}


class LiveBytes(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0
        self.add(tensors)

    def add(self, tensors):
        for tensor in (one for one in tree_leaves(tensors) if isinstance(one, torch.Tensor)):
            self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.add(output := func(*args, **kwargs or {}))
        return output


@pytest.mark.parametrize(
    ("architecture", "checkpointing"),
    [(LLAMA, False), (LLAMA, "selective"), (MIXTRAL, True), (GPT_OSS, False)],
    ids=["llama", "selective", "experts", "gpt-oss"],
)
def test_the_trace_is_within_a_tenth_of_a_real_step(recipe, monkeypatch, architecture, checkpointing):
    def measured(trainer, *arguments):
        with LiveBytes(trainer.state()) as live:
            totals = step(trainer, *arguments)
        peaks.append(live.peak)
        return totals

    overrides = {
        "model.architecture": architecture | DEEP,
        "data.sequence_length": 128,
        "train": {"steps": 2, "batch_size": 4, "micro_batch_size": 2, "precision": "float32"},
        "train.activation_checkpointing": checkpointing,
    }
    step, peaks, traced = Trainer.step, [], rayapp.plan(recipe, overrides, local=True).memory_per_worker
    monkeypatch.setattr(Trainer, "step", measured)
    rayapp.train(recipe, overrides, local=True)
    assert traced == pytest.approx(peaks[-1], rel=0.1)
