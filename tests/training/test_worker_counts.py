"""The promise, on real process groups: the same rows, gradients and losses on any number of workers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayapp
from tests.helpers import GPT2, curve, make_project, metrics, python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    recipe = make_project(folder)
    rayapp.prepare(recipe, local=True)

    def scenario(name, workers, overrides, **more):
        return {"workers": workers, "overrides": {"name": name, **overrides}, **more}

    long = {"train.steps": 50, "train.checkpoint_every": None, "train.learning_rate": 1e-3}
    uneven = long | {"train.micro_batch_size": 2, "data.isolate_documents": True}
    dropout = {"model.architecture": GPT2}
    scenarios = [
        *(
            scenario(
                f"{optimizer}{n}",
                n,
                uneven | {"train.optimizer": optimizer},
                gradients=f"{folder}/{optimizer}{n}",
            )
            for optimizer in ("muon", "adamw")
            for n in (1, 2, 3)
        ),
        *(scenario(f"few{n}", n, {"train.batch_size": 2}) for n in (1, 3)),
        scenario("moved", 3, uneven, stop_at=20),
        scenario("moved", 2, uneven),
        scenario("dropout", 3, dropout),
        scenario("resumed", 3, dropout, stop_at=5),
        scenario("resumed", 3, dropout),
    ]
    done = python(
        Path(__file__).with_name("gloo_workers.py"), recipe, json.dumps(scenarios), OMP_NUM_THREADS="1"
    )
    assert done.returncode == 0, done.stderr
    return folder


def assert_same_run(folder, name, reference):
    ours, theirs = metrics(folder / "runs" / name), metrics(folder / "runs" / reference)
    assert [line["batch_hash"] for line in ours] == [line["batch_hash"] for line in theirs]
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], abs=1e-4)
    assert ours[-1]["validation_loss_by_source"] == pytest.approx(
        theirs[-1]["validation_loss_by_source"], abs=1e-4
    )


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_batch_of_8(folder, optimizer, workers):
    name, reference = f"{optimizer}{workers}", f"{optimizer}1"
    assert metrics(folder / "runs" / name, "workers") == [(workers,)] * 50
    assert_same_run(folder, name, reference)
    torch.testing.assert_close(load_file(folder / name), load_file(folder / reference), atol=1e-6, rtol=1e-5)


def test_more_workers_than_rows(folder):
    assert_same_run(folder, "few3", "few1")


def test_resuming_on_another_count(folder):
    assert metrics(folder / "runs/moved", "workers") == [(3,)] * 20 + [(2,)] * 30
    assert_same_run(folder, "moved", "muon1")


def test_resuming_on_the_same_count_is_exact_even_with_dropout(folder):
    assert list((folder / "runs/resumed/checkpoints").glob("step-00000005-*"))
    assert curve(folder / "runs/resumed") == curve(folder / "runs/dropout")
