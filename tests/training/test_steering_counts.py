"""A branch with a batch schedule skips the same spikes and keeps the same best step on any workers."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import rayapp
from tests.helpers import assert_same_steps, jsonl, metrics
from tests.processes import train_on_workers


def test_a_steered_branch_is_the_same_on_any_workers(forking, recipe, tmp_path):
    rayapp.train(recipe, local=True)
    (tmp_path / "noise.jsonl").write_text(jsonl(["QWXYZ#@%&" * 30] * 20))
    steered = {
        "train.init_from": "tiny@12",
        "data.sequence_length": 48,
        "data.sources.noise": {"path": str(tmp_path / "noise.jsonl"), "weight": {0: 0, 29: 1e6, 31: 0}},
        "train.steps": 100,
        "train.learning_rate": 0.005,
        "train.batch_size": {0: 5, 20: 9},
        "train.skip_steps": [14],
        "train.skip_spikes": True,
        "train.eval_every": 6,
        "train.keep_best": "noise",  # It only gets worse.
        "train.early_stop": 3,
    }
    one = rayapp.train(recipe, steered | {"name": "one"}, local=True)
    assert [line["step"] for line in metrics(one.folder) if line.get("skipped")] == [14, 30, 31]
    assert (one.best_step, one.steps) == (18, 36)

    scenarios = [
        {"workers": 2, "overrides": steered | {"name": "moved"}, "stop_at": 25},
        {"workers": 3, "overrides": steered | {"name": "moved", "cluster.parallelism": "fsdp"}},
    ]
    train_on_workers(recipe, scenarios, **forking)
    moved = tmp_path / "runs/moved"
    assert_same_steps(moved, one.folder)
    weights = (load_file(Path(run, "model/model.safetensors")) for run in (moved, one.folder))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
