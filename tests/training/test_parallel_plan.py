"""Layouts that a recipe or a model cannot take are refused, with the numbers that would do."""

import pytest

import rayapp
from rayapp.models.config import load_config
from rayapp.recipe import load_recipe
from rayapp.training.layout import ParallelLayout
from rayapp.training.parallel_plan import plan_for
from tests.chats import refused
from tests.helpers import GPT2, GPT_OSS, LLAMA, MIXTRAL

SMOL = LLAMA | {
    "hidden_size": 72,
    "intermediate_size": 96,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
CONVOLUTIONS = LLAMA | {
    "model_type": "lfm2",
    "num_key_value_heads": 2,
    "layer_types": ["conv", "full_attention"],
}


@pytest.mark.parametrize(
    ("model", "degrees", "message"),
    [
        (
            SMOL,
            {"tensor": 2},
            "tensor_parallel cannot be 2: .* 9 attention heads and 3 key-value heads. It can be 1 or 3.",
        ),
        (SMOL, {"context": 2}, "context_parallel cannot be 2: .* It can be 1, 3 or 9."),
        (SMOL, {"tensor": 3, "context": 9}, "of which a tensor worker has 3. It can be 1 or 3."),
        (LLAMA | {"intermediate_size": 33}, {"tensor": 2}, "a layer of 33 features. It can be only 1."),
        (GPT2, {"tensor": 2}, "gpt2 has no plan that divides its blocks"),
        (GPT_OSS, {"tensor": 2}, "gpt_oss has no plan that divides its blocks"),
        (LLAMA, {"expert": 2}, "llama has no plan for experts"),
        (MIXTRAL, {"expert": 3}, "4 experts in a layer. It can be 1, 2 or 4."),
        (
            {"model_type": "bloom", "hidden_size": 32, "n_layer": 1, "n_head": 2},
            {"context": 2},
            "no other attention function",
        ),
        (LLAMA | {"model_type": "cohere", "use_qk_norm": True}, {"tensor": 2}, "a norm for each head"),
        (CONVOLUTIONS, {"context": 2}, "mixes tokens by other means than attention"),
    ],
)
def test_degrees_that_a_model_cannot_take(recipe, model, degrees, message):
    loaded = load_recipe(recipe, {"model.architecture": model})
    with refused(message):
        plan_for(loaded, load_config(loaded), ParallelLayout(54, **degrees))


@pytest.mark.parametrize(
    ("kind", "key"), [("tensor", "base_model_tp_plan"), ("expert", "base_model_ep_plan")]
)
def test_a_style_that_is_not_known(recipe, kind, key):
    config = load_config(loaded := load_recipe(recipe, {"model.architecture": MIXTRAL}))
    setattr(config, key, getattr(config, key) | {"layers.*.mlp.gate": "diagonal"})
    with refused("the style diagonal, which rayapp does not know. It can be only 1"):
        plan_for(loaded, config, ParallelLayout(2, **{kind: 2}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["cluster.workers=6", "cluster.tensor_parallel=2", "cluster.context_parallel=2"],
            "groups of 4.* make it 4 or 8",
        ),
        (["cluster.workers=[1,3]", "cluster.expert_parallel=4"], "groups of 4.* make it 4"),
        (["cluster.context_parallel=2", "model.attention=sdpa"], "needs model.attention=auto"),
        (
            [
                "cluster.tensor_parallel=2",
                "train.objective=grpo",
                "train.grpo.rewards.a.pattern=a",
                "train.grpo.max_new_tokens=4",
            ],
            "takes no cluster.tensor_parallel",
        ),
        (["model.quantization=nf4"], "frozen base of a LoRA run"),
        (["train.tensor_model_parallel_size=2"], "cluster.tensor_parallel"),
    ],
)
def test_recipes_that_are_refused(recipe, overrides, message):
    with refused(message):
        load_recipe(recipe, overrides)


def test_train_refuses_before_it_tokenizes_or_starts_ray(recipe, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with refused("cannot be 4: this model has 2 attention heads.* It can be 1 or 2"):
        rayapp.train(recipe, ["cluster.tensor_parallel=4"])
    assert not list(tmp_path.glob("runs/tokens/*.shard"))
