"""What the trace says of divided and quantized models, and what `auto` picks."""

import json

import pytest

import rayapp
from benchmarks.layouts import traced
from rayapp.models.config import load_config
from rayapp.recipe import load_recipe
from rayapp.training.planning import planner
from rayapp.training.planning.estimator import MemoryEstimator
from rayapp.training.planning.target import Target, parse_gpus
from tests.helpers import ROOT

GIB = 1 << 30
SHALLOW = {"model.architecture.num_hidden_layers": 4}


@pytest.fixture(autouse=True)
def traced_here(monkeypatch):
    monkeypatch.setattr(planner, "call_in_child", lambda work, *_, **__: work())


def plan(name, overrides, gpus="H100"):
    return rayapp.plan(
        ROOT / f"configs/{name}.yaml", {"train.micro_batch_size": 1} | overrides, gpus=gpus, data=False
    )


@pytest.mark.parametrize(
    ("name", "workers", "billions"),
    [("llama-70b-32k", 64, 71), ("llama-8b-128k", 8, 8), ("qwen3-30b-a3b", 16, 31)],
)
def test_the_large_recipes_fit(name, workers, billions):
    found = plan(name, {})
    assert (found.fits, found.warnings, found.workers, round(found.parameters / 1e9)) == (
        True,
        [],
        workers,
        billions,
    )
    assert found.memory_by_part["optimizer state"] == pytest.approx(8 * found.parameters / workers, rel=0.01)


def test_qlora_of_70b_fits_one_card_and_is_suggested(tmp_path):
    shape = load_config(load_recipe(ROOT / "configs/llama-70b-32k.yaml")).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(shape))
    base = {"model.pretrained": str(tmp_path)}
    found = plan("llama-70b-qlora", base)
    assert (found.fits, found.warnings) == (True, [])
    assert found.memory_by_part["weights"] == pytest.approx(40.5 * GIB, rel=0.02)
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 4}))
    unquantized = plan("llama-70b-qlora", base | {"model.quantization": None}, "1x14GB")
    assert unquantized.suggestions[0] == ["model.quantization=nf4"]


def test_8_bit_moments_and_offload_are_counted():
    states = [
        plan("llama-8b", SHALLOW | more, "1xH100").memory_by_part.get("optimizer state", 0) / GIB
        for more in ({}, {"train.optimizer": "adamw8bit"}, {"cluster.offload": True})
    ]
    embeddings = 8 * 128256 * 4096 / GIB
    assert states[1] == pytest.approx(embeddings + (states[0] - embeddings) / 4, rel=0.01)
    assert states[2] <= embeddings + 0.01


def test_auto_picks_what_fits_the_cards_and_says_why():
    auto = SHALLOW | {"cluster.parallelism": "auto", "train.activation_checkpointing": False}
    roomy = plan("llama-8b", auto, "8xH100")
    assert roomy.fits and roomy.layout == ["cluster.parallelism=ddp"]
    long = auto | {"data.sequence_length": 131072, "model.architecture.max_position_embeddings": 131072}
    tight = plan("llama-8b", long, "4x32GB")
    assert tight.fits and "fastest that fits 4 x 32GB" in tight.layout_reason
    assert any("_parallel=" in one for one in tight.layout)
    stated = dict(one.split("=") for one in tight.layout)
    stated["train.activation_checkpointing"] = True
    assert plan("llama-8b", long | stated, "4x32GB").memory_per_worker == tight.memory_per_worker
    nowhere = plan("llama-8b", long, "1xT4")
    assert not nowhere.fits and nowhere.layout_reason.startswith("no layout fits")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("llama-70b-32k", {"cluster.parallelism": "hybrid"}), ("qwen3-30b-a3b", {"cluster.tensor_parallel": 2})],
)
def test_the_formula_for_traffic_matches_a_count(name, overrides):
    recipe = load_recipe(ROOT / f"configs/{name}.yaml", overrides | {"train.activation_checkpointing": False})
    target = Target.of_gpus(recipe.cluster.fewest_workers, parse_gpus("H100")[1])
    expected = traced.formula(MemoryEstimator(load_config(recipe)), recipe, target, 2).total()
    assert traced.counted(recipe, target, 2) == pytest.approx(expected, rel=0.02)
