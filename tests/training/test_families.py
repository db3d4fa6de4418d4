"""Families that are built unlike Llama, each with the settings that it once failed on."""

import pytest
from transformers import AutoConfig

import rayapp
from rayapp.models.counting import attention_widths
from rayapp.training import compiling, setup
from tests.chats import chat_recipe, make_model, pairs
from tests.helpers import LLAMA, MIXTRAL, assert_same_steps, metrics

GROUPED = LLAMA | {"num_key_value_heads": 1, "head_dim": 16}
GEMMA = GROUPED | {
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 336,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0,
}
FSDP, LORA = {"cluster.parallelism": "fsdp"}, {"model.lora": True}
# With what both runs have, and what the second has too.
CASES = {
    "a bias that is a parameter": (
        GROUPED
        | {"model_type": "ernie4_5_moe", "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
        {},
        FSDP,
    ),
    "float32 positions": (
        {"model_type": "xglm", "d_model": 32, "ffn_dim": 64, "num_layers": 2, "attention_heads": 2},
        {"train.precision": "bfloat16"},
        FSDP,
    ),
    "weights that change": (
        GEMMA | {"model_type": "gemma3n_text", "laurel_rank": 8, "activation_sparsity_pattern": [0.0, 0.0]},
        {},
        {"train.compile": True, "train.activation_checkpointing": True},
    ),
    "a router that is a linear layer": (MIXTRAL | {"model_type": "phimoe"}, {"train.steps": 1}, LORA),
    "mamba": ({"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1}, {"train.steps": 1}, LORA),
}


@pytest.mark.parametrize("case", CASES)
def test_a_setting_leaves_the_losses_as_they_are(tmp_path, monkeypatch, case):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    setup._reset_compiler_if_changed.cache_clear()
    architecture, both, second = CASES[case]
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "model", architecture), pairs(40))
    runs = (
        rayapp.train(recipe, {"name": name, "train.steps": 2} | both | more, local=True)
        for name, more in (("plain", {}), ("other", second))
    )
    expected, found = ([loss for (loss,) in metrics(run.folder, "loss")] for run in runs)
    assert found == pytest.approx(expected, abs=5e-3 if "train.precision" in both else 1e-4)


def test_shared_prefixes_can_be_compiled_and_recomputed(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "eager")
    setup._reset_compiler_if_changed.cache_clear()
    recipe = chat_recipe(tmp_path, chat_model, pairs(8), "grpo")
    compiled = {"name": "compiled", "train.compile": True, "train.activation_checkpointing": True}
    runs = (rayapp.train(recipe, more, local=True) for more in ({}, compiled))
    expected, found = ([norm for (norm,) in metrics(run.folder, "grad_norm")] for run in runs)
    assert found == pytest.approx(expected, abs=1e-4)


def test_layers_with_heads_of_their_own_width_are_planned(tmp_path):
    architecture = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 32}
    assert attention_widths(AutoConfig.for_model(**architecture)) == (2 * (16 + 32) / 2, (16 + 32) / 2)
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "model", architecture), pairs(8), "grpo")
    plan = rayapp.plan(recipe, local=True)
    assert plan.fits and not plan.warnings


def test_experts_that_ask_for_their_own_loss_can_sample(tmp_path):
    def rewards(name, architecture):
        (folder := tmp_path / name).mkdir()
        recipe = chat_recipe(folder, make_model(folder / "model", architecture), pairs(4), "grpo")
        return metrics(rayapp.train(recipe, local=True).folder, "reward", "completion_tokens")

    assert rewards("asking", MIXTRAL | {"output_router_logits": True}) == rewards("plain", MIXTRAL)


def test_blocks_that_share_weights_train_from_scratch_under_fsdp(recipe):
    layers = {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "use_mamba_kernels": False,
    }
    zamba = (
        LLAMA | layers | {"model_type": "zamba2", "n_mamba_heads": 2, "mamba_d_state": 8, "chunk_size": 16}
    )
    ddp, fsdp = (
        rayapp.train(
            recipe, {"name": name, "model.architecture": zamba, "train.steps": 2} | more, local=True
        ).folder
        for name, more in (("ddp", {}), ("fsdp", FSDP))
    )
    assert_same_steps(fsdp, ddp)
