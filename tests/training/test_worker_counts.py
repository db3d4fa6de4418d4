"""The promise, on real process groups: the same rows, gradients and losses on any number of workers."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayapp
from tests.helpers import (
    GLM_MOE,
    GPT2,
    LLAMA,
    MIXTRAL,
    assert_same_steps,
    curve,
    make_project,
    metrics,
)
from tests.processes import train_on_workers

FSDP = {"cluster.parallelism": "fsdp"}
# Fewer experts than workers, so that one holds none.
EXPERTS = LLAMA | {
    "model_type": "mixtral",
    "num_key_value_heads": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}
BALANCED = {
    "loss": {"model.architecture": MIXTRAL, "train.expert_loss_weight": 1},
    "bias": {"model.architecture": GLM_MOE, "train.expert_bias_rate": 7e-4},
}
# Its routing bias is a parameter.
ERNIE = LLAMA | {"model_type": "ernie4_5_moe", "num_key_value_heads": 1, "moe_intermediate_size": 16}
HALVED = {
    "model.architecture": ERNIE | {"moe_num_experts": 4, "moe_k": 2},
    "train.precision": "bfloat16",
    "train.expert_bias_rate": 1e-4,
}
STEADY_GPT2 = GPT2 | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
NO_POSITIONS = {"architecture": STEADY_GPT2, "position_embeddings": False}
REVERSED = {
    "data.order": "documents",
    "data.sources.b.weight": 1,
    "data.sources.b.perturbation": "reverse_full",
}


@pytest.fixture(scope="module")
def folder(forking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    recipe = make_project(folder)
    rayapp.prepare(recipe, local=True)

    def scenario(name, workers, overrides, **more):
        # Seven held-out rows divide unevenly among any of these workers.
        return {"workers": workers, "overrides": {"name": name, "train.eval_rows": 7, **overrides}, **more}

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
        *(
            scenario(
                f"{optimizer}-fsdp",
                3,
                uneven | FSDP | {"train.optimizer": optimizer},
                gradients=f"{folder}/{optimizer}-fsdp",
            )
            for optimizer in ("muon", "adamw")
        ),
        scenario("hybrid", 4, uneven | {"cluster.parallelism": "hybrid"}, on_node=2),
        scenario("few-fsdp", 3, FSDP | {"train.batch_size": 2, "train.activation_checkpointing": True}),
        scenario("mixed", 2, uneven, stop_at=10),
        scenario("mixed", 3, uneven | FSDP, stop_at=20),
        scenario("mixed", 2, uneven | FSDP, stop_at=30),
        scenario("mixed", 1, uneven),
        scenario("halved-one", 1, HALVED),
        *(
            scenario(f"{name}{n}", n, {"model": model, "cluster.parallelism": kind} | more)
            for name, model, more in [
                ("experts", {"architecture": EXPERTS}, {}),
                ("tied", {"architecture": STEADY_GPT2}, {}),
                ("marked", {"pretrained": f"{folder}/runs/tied3"}, {"tokenizer": None} | REVERSED),
                ("given", NO_POSITIONS | {"initial_weights": f"{folder}/runs/tied3"}, REVERSED),
                ("tuned-tied", {"pretrained": f"{folder}/runs/tied3"}, {"tokenizer": None}),
                ("tuned-bias", {"pretrained": f"{folder}/runs/halved-one"}, {"tokenizer": None}),
                ("tuned-experts", {"pretrained": f"{folder}/runs/experts3"}, {"tokenizer": None}),
            ]
            for n, kind in [(1, "ddp"), (3, "fsdp")]
        ),
        *(
            scenario(f"{method}-{name}", n, balanced | more, **stop)
            for method, balanced in BALANCED.items()
            for name, n, more, stop in [
                ("one", 1, {}, {}),
                ("moved", 3, FSDP | {"train.activation_checkpointing": True}, {"stop_at": 5}),
                ("moved", 2, {"train.micro_batch_size": 1}, {}),
            ]
        ),
        scenario("halved-fsdp", 3, HALVED | FSDP),
        scenario("slow-export", 2, FSDP | {"train.steps": 1}, collective_seconds=6),
        scenario("dropout", 3, dropout),
        scenario("resumed", 3, dropout, stop_at=5),
        scenario("resumed", 3, dropout),
    ]
    train_on_workers(recipe, scenarios, **forking)
    return folder


def assert_same_run(folder, name, reference):
    assert_same_steps(folder / "runs" / name, folder / "runs" / reference)
    ours, theirs = metrics(folder / "runs" / name), metrics(folder / "runs" / reference)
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


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_fsdp_gives_the_gradients_of_one_worker(folder, optimizer):
    name, reference = f"{optimizer}-fsdp", f"{optimizer}1"
    assert_same_run(folder, name, reference)
    torch.testing.assert_close(load_file(folder / name), load_file(folder / reference), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "model", ["experts", "tied", "tuned-tied", "tuned-bias", "tuned-experts", "marked", "given"]
)
def test_fsdp_creates_loads_and_exports_the_same_model(folder, model):
    assert_same_run(folder, f"{model}3", f"{model}1")
    sharded, whole = (folder / f"runs/{model}{n}/model" for n in (3, 1))
    assert sorted(file.name for file in sharded.iterdir()) == sorted(file.name for file in whole.iterdir())
    assert (sharded / "config.json").read_text() == (whole / "config.json").read_text()
    weights = [load_file(one / "model.safetensors") for one in (sharded, whole)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["experts3", "tuned-tied3"])
def test_one_process_exports_a_sharded_checkpoint(folder, name, tmp_path):
    shutil.copytree(folder / "runs/tokens", tmp_path / "tokens")
    run = shutil.copytree(folder / "runs" / name, tmp_path / name, ignore=shutil.ignore_patterns("model"))
    exports = rayapp.export(run, tmp_path / "out"), folder / "runs" / name / "model"
    torch.testing.assert_close(
        *(load_file(Path(one, "model.safetensors")) for one in exports), atol=0, rtol=0
    )


@pytest.mark.parametrize(("name", "parts"), [("muon3", 1), ("muon-fsdp", 3), ("hybrid", 2)])
def test_every_worker_writes_and_nothing_is_written_twice(folder, name, parts):
    (checkpoint,) = (folder / "runs" / name / "checkpoints").iterdir()
    tensors = json.loads((checkpoint / "checkpoint.json").read_text())["tensors"]
    assert len(tensors["weights.model.lm_head.weight"]["chunks"]) == parts
    files = [load_file(file) for file in checkpoint.glob("*.safetensors")]
    assert len(files) == metrics(folder / "runs" / name)[0]["workers"]
    stored = sum(chunk.numel() for file in files for chunk in file.values())
    assert stored == sum(math.prod(tensor["shape"]) for tensor in tensors.values())


@pytest.mark.parametrize("method", BALANCED)
def test_experts_are_balanced_alike_on_any_workers_and_after_a_resume(folder, method):
    moved, one = (folder / f"runs/{method}-{name}" for name in ("moved", "one"))
    assert metrics(moved, "workers") == [(3,)] * 5 + [(2,)] * 7
    assert_same_steps(moved, one)
    assert metrics(moved, "expert_imbalance") == metrics(one, "expert_imbalance")
    weights = [load_file(run / "model/model.safetensors") for run in (moved, one)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
    assert any(one.any() for name, one in weights[0].items() if "bias" in name) == (method == "bias")


def test_fsdp_in_bfloat16_stays_near_one_worker(folder):
    sharded, one = (folder / f"runs/halved-{name}" for name in ("fsdp", "one"))
    losses = [[loss for (loss,) in metrics(run, "loss")] for run in (sharded, one)]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    weights = load_file(sharded / "model/model.safetensors")
    (steps,) = (one / 1e-4 for name, one in weights.items() if "correction_bias" in name)
    assert steps.any() and torch.allclose(steps, steps.round(), atol=1e-4)


def test_an_export_may_take_longer_than_a_collective_waits(folder):
    assert (folder / "runs/slow-export/summary.json").exists()


def test_sharding_within_nodes(folder):
    assert_same_run(folder, "hybrid", "muon1")


def test_resuming_across_ddp_fsdp_and_counts(folder):
    assert metrics(folder / "runs/mixed", "workers") == [(n,) for n in (2, 3, 2, 1, 1) for _ in range(10)]
    assert_same_run(folder, "mixed", "muon1")


@pytest.mark.parametrize("name", ["few3", "few-fsdp"])
def test_more_workers_than_rows(folder, name):
    assert_same_run(folder, name, "few1")


def test_resuming_on_another_count(folder):
    assert metrics(folder / "runs/moved", "workers") == [(3,)] * 20 + [(2,)] * 30
    assert_same_run(folder, "moved", "muon1")


def test_resuming_on_the_same_count_is_exact_even_with_dropout(folder):
    assert list((folder / "runs/resumed/checkpoints").glob("step-00000005-*"))
    assert curve(folder / "runs/resumed") == curve(folder / "runs/dropout")
