"""The promise for every objective of post-training, with and without LoRA, on real process groups."""

import pytest
import torch
from safetensors.torch import load_file

from rayapp.runs.folder import RunFolder
from tests.chats import chat_recipe, make_model, pairs, write_records
from tests.helpers import GPT2, LLAMA, assert_same_steps, metrics
from tests.processes import train_on_workers

OBJECTIVES = ["sft", "dpo", "kto", "reward", "grpo", "distill"]
FSDP, LORA = {"cluster.parallelism": "fsdp"}, {"model.lora": {"rank": 2}}


@pytest.fixture(scope="module")
def folder(forking, tmp_path_factory, chat_model):
    folder = tmp_path_factory.mktemp("post")
    grpo = chat_recipe(folder, chat_model, pairs(12), "grpo")["train"]["grpo"] | {
        "beta": 0.1,
        "max_new_tokens": 40,
    }
    recipe = write_records(folder / "recipe.yaml", [chat_recipe(folder, chat_model, pairs(12))])
    teacher = make_model(folder / "teacher", LLAMA | {"hidden_size": 48, "tie_word_embeddings": True}, seed=1)
    distill = {
        "teacher": teacher,
        "beta": 0.5,
        "cross_entropy_weight": 0.3,
        "on_policy": 0.3,
        "max_new_tokens": 5,
    }
    scenarios = []

    def add(name, workers, objective, overrides, **more):
        # Five rows divide unevenly, and two leave a worker without any.
        rows = {"train.batch_size": 2 if "model.lora" in overrides else 5, "train.micro_batch_size": 1}
        common = {"name": name, "train.objective": objective, "train.steps": 6, "data.split": "80,20", **rows}
        own = {"train.grpo": grpo, "train.steps": 2} if objective == "grpo" else {}
        own |= {"train.distill": distill, "train.steps": 2} if objective == "distill" else {}
        scenarios.append({"workers": workers, "overrides": common | own | overrides, **more})

    for objective in OBJECTIVES:
        for way, overrides in (("whole", {}), ("lora", LORA | {"train.activation_checkpointing": True})):
            for layout, workers, more in (("one", 1, {}), ("ddp", 3, {}), ("fsdp", 3, FSDP)):
                name = f"{objective}-{way}-{layout}"
                add(name, workers, objective, overrides | more, gradients=f"{folder}/{name}")
    practised = {
        "iterations": 2,
        "epsilon": 0.02,
        "mini_batches": 2,
        "mask_truncated": True,
        "drop_groups_without_spread": True,
    }
    practised |= {
        "group_size": 8,
        "max_new_tokens": 60,
        "tools": {"functions": ["tests.tools:fetch"], "max_turns": 1},
    }
    tools = {
        "train.grpo": grpo | practised,
        "train.steps": 1,
        "train.batch_size": 3,
        "data.sequence_length": 300,
        "data.split": "1",
    }
    add("tools-one", 1, "grpo", tools, always_calls="fetch")
    add("tools-fsdp", 2, "grpo", tools | FSDP, always_calls="fetch")
    failing = {"max_new_tokens": 2, "rewards": {"own": {"function": "tests.tools:fails_on_last_worker"}}}
    add("failed", 2, "grpo", FSDP | {"train.grpo": failing}, fails=True)
    add("moved", 3, "dpo", LORA | FSDP, stop_at=3)
    add("moved", 2, "dpo", LORA)
    halved = {
        "model.pretrained": make_model(folder / "gpt2", GPT2 | {"n_positions": 96}),
        "train.precision": "bfloat16",
    }
    add("halved-one", 1, "reward", LORA | halved)
    add("halved-fsdp", 2, "reward", LORA | halved | FSDP)
    add("distill-moved", 2, "distill", FSDP, stop_at=1)
    add("distill-moved", 1, "distill", {})
    add("distill-halved", 2, "distill", FSDP | {"train.precision": "bfloat16"})
    train_on_workers(recipe, scenarios, **forking)
    return folder


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("way", ["whole", "lora"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_one_worker_equals_three(folder, objective, way, layout):
    names = f"{objective}-{way}-{layout}", f"{objective}-{way}-one"
    three, one = (folder / "runs" / name for name in names)
    assert set(metrics(three, "workers")) == {(3,)}
    assert_same_steps(three, one)
    gradients = [load_file(folder / name) for name in names]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    assert max(gradient.abs().max() for gradient in gradients[0].values()) > 1e-4
    last = [metrics(run)[-1] for run in (three, one)]
    for key in last[1].keys() & {
        "validation_loss",
        "margin",
        "kl",
        "reward",
        "validation_margin",
        "validation_pair_accuracy",
    }:
        assert last[0][key] == pytest.approx(last[1][key], abs=1e-4), key
    for part in ["model/model", "adapter/adapter_model"][: 1 + (way == "lora")]:
        weights = (load_file(run / f"{part}.safetensors") for run in (three, one))
        torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_tools_and_several_updates_do_not_depend_on_the_workers(folder):
    (one,), (two,) = (metrics(folder / f"runs/tools-{name}") for name in ("one", "fsdp"))
    assert one["tool_calls"] > 0 and one["clipped"] > 0
    for key in ("loss", "grad_norm", "kl", "clipped", "tool_calls", "completion_tokens"):
        assert two[key] == pytest.approx(one[key], abs=1e-4), key


def test_all_workers_save_when_the_reward_of_one_fails(folder):
    run = RunFolder.at(str(folder / "runs/failed"))
    assert run.checkpoints().steps() == [1] and not run.result()


def test_a_run_moves_between_layouts(folder):
    assert_same_steps(folder / "runs/moved", folder / "runs/dpo-lora-one")
    assert [workers for (workers,) in metrics(folder / "runs/moved", "workers")] == [3, 3, 3, 2, 2, 2]


def test_a_teacher_moves_between_layouts_and_may_be_halved(folder):
    moved, halved, one = (folder / f"runs/distill-{name}" for name in ("moved", "halved", "whole-one"))
    assert_same_steps(moved, one)
    assert metrics(moved, "workers") == [(2,), (1,)]
    losses = [metrics(run)[-1]["validation_divergence"] for run in (halved, one)]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)


def test_frozen_weights_may_be_halved_under_fsdp(folder):
    losses = [
        [loss for (loss,) in metrics(folder / f"runs/halved-{name}", "loss")] for name in ("one", "fsdp")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)
    assert losses[0][-1] < losses[0][0]
