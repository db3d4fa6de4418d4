"""What `plan` says of GPUs that are not here, and what `train` does with the same estimate."""

import json

import pytest

import rayapp
from rayapp.cluster.capacity import capacity_of
from rayapp.cluster.local import LocalCluster
from rayapp.cluster.placement import Autoscaler, WorkerRequest
from rayapp.training.planning import planner, trace
from rayapp.training.planning.target import Target, parse_gpus
from rayapp.training.planning.upper_bound import ModelShape
from tests.chats import chat_recipe, pairs, refused
from tests.helpers import LLAMA, ROOT, cli

GIB = 1 << 30
LLAMA_8B = ROOT / "configs/llama-8b.yaml"


@pytest.fixture(autouse=True)
def traced_here(monkeypatch):
    """Saves each estimate a child process, and an import of torch."""
    monkeypatch.setattr(planner, "call_in_child", lambda work, *_, **__: work())


def test_the_8b_model_fits_8_h100_and_needs_no_input(tmp_path):
    done = cli("plan", LLAMA_8B, "--gpus", "8xH100", "--no-data", "--json", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    plan, parameters = json.loads(done.stdout), 8_030_261_248
    assert (plan["fits"], plan["suggestions"], plan["warnings"]) == (True, [], [])
    assert (plan["parameters"], plan["workers"], plan["precision"]) == (parameters, 8, "bfloat16")
    assert plan["memory_by_part"]["optimizer state"] == pytest.approx(8 * parameters / 8, rel=0.01)
    assert 16 * parameters / 8 < plan["memory_per_worker"] == sum(plan["memory_by_part"].values())
    # Six operations for each weight that multiplies, and the causal half of attention or all of it.
    hours = 6 * (parameters - 128256 * 4096) * plan["tokens"] / (0.4 * 989e12) / 3600
    assert hours < plan["gpu_hours"] < 1.3 * hours
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("gpus", ["8xH100", "64xH100"])
def test_the_mixture_of_experts_fits_each_node(gpus):
    plan = rayapp.plan(ROOT / "configs/olmoe-7b.yaml", gpus=gpus, data=False)
    assert plan.memory_by_part["weights"] == pytest.approx(4 * plan.parameters / 8, rel=0.01)
    assert (plan.fits, plan.warnings, round(plan.parameters / 1e8)) == (True, [], 69)
    assert plan.gpu_hours < 6 * plan.parameters * plan.tokens / (0.4 * 989e12) / 3600 / 3


def test_what_is_suggested_fits():
    unsharded = ["cluster.parallelism=ddp", "train.activation_checkpointing=false"]
    plan = rayapp.plan(LLAMA_8B, unsharded, gpus="8xH100", data=False)
    assert not plan.fits and plan.memory_per_worker > 16 * plan.parameters
    assert "does not fit" in plan.warnings[0]
    assert "cluster.parallelism=fsdp" in plan.suggestions[0]
    assert rayapp.plan(LLAMA_8B, unsharded + plan.suggestions[0], gpus="8xH100", data=False).fits


def test_a_recurrent_model_is_traced_in_short_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "_MAX_OPERATIONS", 4000)
    layers = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
    recipe = {
        "model": {"architecture": LLAMA | layers | {"num_key_value_heads": 1, "vocab_size": 300}},
        "tokenizer": "null:299",
        "data": {"sources": {"chats": "absent.jsonl"}, "sequence_length": 4096},
        "train": {"objective": "sft", "batch_size": 1},
    }
    assert rayapp.plan(recipe, gpus="1xH100", data=False).warnings == []


def test_a_large_model_is_planned_without_being_made(recipe):
    overrides = {
        "model.architecture": {"model_type": "llama", "vocab_size": 32000},
        "cluster.accelerator": "gpu",
    }
    plan = rayapp.plan(recipe, overrides)
    assert plan.parameters == 6_738_415_616
    assert plan.memory_per_worker > 12 * plan.parameters


def test_flash_attention_is_planned_where_it_is_not_installed(recipe):
    usual, flash = (
        rayapp.plan(recipe, {"model.attention": name}, gpus="1xH100", data=False)
        for name in ("auto", "flash_attention_2")
    )
    assert flash == usual


def test_it_warns_of_repeats_and_of_idle_workers(recipe):
    assert rayapp.plan(recipe, local=True).warnings == []
    idle, *repeats = rayapp.plan(recipe, ["train.steps=5000"], gpus="16xA100", local=True).warnings
    assert "of 16 workers, 8 would be idle" in idle
    assert [one.split()[:4] for one in repeats] == [["The", "run", "repeats", name] for name in "ab"]


@pytest.mark.parametrize(
    ("text", "count", "name", "gib"),
    [
        ("64xH100", 64, "H100", 79),
        ("h100", None, "H100", 79),
        ("8 x A100-40GB", 8, "A100 40GB", 39),
        ("2xA100-80GB", 2, "A100", 79),
        ("4xrtx4090", 4, "RTX 4090", 23),
        ("8x96GB", 8, "96GB", 91),
    ],
)
def test_gpus_as_people_write_them(text, count, name, gib):
    found, card = parse_gpus(text)
    assert (found, card.name, card.memory_bytes // GIB) == (count, name, gib)


@pytest.mark.parametrize("text", ["", "8", "0xH100", "8xH1000", "8x0GB"])
def test_unknown_gpus_are_refused_with_the_known_ones(text):
    with refused("The cards are H100-PCIe"):
        parse_gpus(text)


def test_a_run_that_cannot_fit_is_refused_before_a_worker_is_asked_for(recipe, monkeypatch, tmp_path):
    class Asked(Exception): ...

    def ask(_):
        raise Asked

    monkeypatch.setattr(LocalCluster, "check_capacity", ask)
    huge = {"model.architecture": LLAMA | {"hidden_size": 1 << 15, "num_hidden_layers": 200}}
    with refused("does not fit 1 CPU worker.*cluster.memory_check=false"):
        rayapp.train(recipe, huge, local=True)
    assert not list(tmp_path.glob("runs/tokens/*.shard"))
    with pytest.raises(Asked):
        rayapp.train(recipe, huge | {"cluster.memory_check": False}, local=True)


def test_a_small_run_is_not_traced(recipe, monkeypatch):
    monkeypatch.delattr(planner, "_estimate_in_process")
    assert rayapp.train(recipe, ["train.steps=1"], local=True).steps == 1


@pytest.mark.parametrize("key", ["layer_types", "layers_block_type"])
def test_a_config_may_give_its_depth_only_as_a_list_of_layers(key):
    assert ModelShape.of({"hidden_size": 32, key: ["mamba", "attention", "moe"]}, 100).layers == 3


@pytest.mark.parametrize("objective", ["sft", "reward"])
def test_train_takes_the_micro_batch_of_the_plan(tmp_path, chat_model, monkeypatch, capsys, objective):
    recipe, overrides = chat_recipe(tmp_path, chat_model, pairs(8), objective), {"train.batch_size": 8}
    room = rayapp.plan(recipe, overrides | {"train.micro_batch_size": 4}, local=True).memory_per_worker
    for available, rows in ((room, 4), (room - 1, 3)):
        monkeypatch.setattr(Target, "available_bytes", lambda *_, available=available: available)
        assert rayapp.plan(recipe, overrides, local=True).micro_batch_size == rows
        rayapp.train(recipe, overrides | {"name": f"rows{rows}"}, local=True)
        (started,) = (one for one in capsys.readouterr().out.splitlines() if one.startswith("Training "))
        assert f" {rows * 96 * (1 + (objective == 'reward'))} tokens" in started


L4, H100 = {"GPU": 1, "accelerator_type:L4": 1}, {"GPU": 8, "accelerator_type:H100": 1}


@pytest.mark.parametrize(
    ("nodes", "autoscaler", "expected"),
    [
        ([{"CPU": 4}, L4], None, ("L4", 1)),
        ([L4], Autoscaler({"GPU": 16}, [L4, H100]), ("H100", 8)),
        ([L4], Autoscaler(None), (None, 16)),
        ([L4, {"GPU": 2}], None, (None, 2)),
    ],
)
def test_a_cluster_is_taken_at_its_best(nodes, autoscaler, expected):
    capacity = capacity_of(WorkerRequest("GPU", 2, 16, 16), nodes, autoscaler)
    assert (capacity.card and capacity.card.name, capacity.on_node) == expected
    assert capacity.workers == 16
