"""Towers, adapted experts and adapters as bases, with each weight really divided among workers."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.chats import chat_recipe, make_model, pairs
from tests.families import make_family
from tests.helpers import LLAMA, assert_same_steps
from tests.objectives.test_positions import SPARSE
from tests.processes import train_on_workers

FSDP = {"cluster.parallelism": "fsdp"}
CASES = {
    "lora": {"model.lora": True, "train.activation_checkpointing": True},
    "whole": {"model.pretrained": "{folder}/runs/lora-1/adapter", "train.objective": "dpo"},
    "sparse": {
        "model.pretrained": "{folder}/sparse",
        "train.objective": "dpo",
        "train.activation_checkpointing": True,
    },
}
LATER = {"lora": FSDP, "whole": {}, "sparse": FSDP}
SPARSE_EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
SPARSE_EXPERTS |= {"first_k_dense_replace": 1, "moe_intermediate_size": 16, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def runs(forking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    recipe = chat_recipe(folder, make_family(folder / "base", "qwen3_vl_moe"), pairs(16))
    make_model(folder / "sparse", LLAMA | SPARSE | SPARSE_EXPERTS | {"model_type": "deepseek_v32"})
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    scenarios = [
        scenario
        for case, overrides in CASES.items()
        for scenario in (
            {"workers": 1, "overrides": overrides | {"name": f"{case}-1"}},
            {"workers": 3, "overrides": overrides | FSDP | {"name": f"{case}-n"}, "stop_at": 2},
            {"workers": 2, "overrides": overrides | LATER[case] | {"name": f"{case}-n"}},
        )
    ]
    scenarios = json.loads(json.dumps(scenarios).replace("{folder}", str(folder)))
    train_on_workers(folder / "recipe.yaml", scenarios, XDG_CACHE_HOME=str(folder / "cache"), **forking)
    return folder / "runs"


@pytest.mark.parametrize("case", CASES)
def test_the_steps_and_the_model_are_those_of_one_worker(runs, case):
    assert_same_steps(runs / f"{case}-n", runs / f"{case}-1")
    one, several = (load_file(runs / f"{case}-{name}/model/model.safetensors") for name in (1, "n"))
    torch.testing.assert_close(several, one, atol=2e-3, rtol=0)
    base = load_file(runs.parent / "base/model.safetensors")
    assert all(several[key].equal(base[key].float()) for key in base if "visual" in key and case != "sparse")
