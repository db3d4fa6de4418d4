"""`model.config`, and a branch with another config."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rayapp
from rayapp.models import build, same_weights
from rayapp.models.config import config_of, from_pretrained
from rayapp.recipe import Model
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import GPT2, LLAMA, make_project, metrics

GROUPED = LLAMA | {"num_key_value_heads": 2, "max_position_embeddings": 64}
MISTRAL, QWEN = GROUPED | {"model_type": "mistral"}, GROUPED | {"model_type": "qwen2"}
GEMMA = GROUPED | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 8}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}


def loss_of(model, batch):
    ids = torch.tensor([row.input_ids for row in batch.rows])
    return model(input_ids=ids, labels=ids).loss.item()


@pytest.mark.parametrize(
    ("architecture", "keys", "same_as"),
    [
        (GROUPED, {"rope_theta": 5}, {}),
        (
            GROUPED | {"rope_theta": 50},
            {"rope_scaling": YARN, "max_position_embeddings": 256},
            {"rope_scaling": YARN | {"original_max_position_embeddings": 64}},
        ),
        (GROUPED | {"rope_scaling": LLAMA3}, {"rope_scaling": None}, {}),
        (
            GROUPED | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
            {"max_position_embeddings": 8},
            {},
        ),
        (MISTRAL, {"sliding_window": 4}, {}),
        (MISTRAL | {"sliding_window": 4}, {"sliding_window": None}, {}),
        (QWEN, WINDOW, {}),
        (GEMMA, {"rope_theta": 2, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}),
    ],
)
def test_keys_reach_the_loss_and_the_export(tmp_path, architecture, keys, same_as):
    base, written = (
        make_model(tmp_path / name, json.loads(json.dumps(settings)))
        for name, settings in [("base", architecture), ("written", architecture | keys | same_as)]
    )
    recipe = make_project(tmp_path)
    overrides = {"model": {"pretrained": base, "config": keys}, "tokenizer": None, "train.steps": 1}
    run = rayapp.train(recipe, overrides | {"train.learning_rate": 1e-12}, local=True).folder
    batch = rayapp.peek(run, local=True)
    before, expected, exported = (
        loss_of(AutoModelForCausalLM.from_pretrained(one), batch) for one in (base, written, f"{run}/model")
    )
    assert abs(before - expected) > 1e-4
    assert [metrics(run)[0]["loss"], exported] == pytest.approx([expected] * 2, abs=1e-5)


def test_an_export_also_has_the_older_keys_and_an_adapter_its_base(tmp_path, chat_model):
    keys = {"rope_theta": 5, "rope_scaling": YARN}
    recipe = chat_recipe(tmp_path, chat_model, pairs(4))
    run = rayapp.train(recipe, {"model.config": keys, "model.lora": True}, local=True).folder
    stored = json.loads(Path(run, "model/config.json").read_text())
    assert stored["rope_theta"] == 5 and stored["rope_scaling"] == stored["rope_parameters"]
    assert AutoConfig.from_pretrained(chat_model).rope_parameters["rope_type"] == "default"
    assert from_pretrained(Model(pretrained=f"{run}/adapter")).rope_parameters == stored["rope_parameters"]


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        (LLAMA, {"rope_thet": 5}, "model.config: unknown key 'rope_thet'. Did you mean 'rope_theta'"),
        (LLAMA, {"rope_parameters": {"rope_thet": 5}}, "Unrecognized keys.*rope_thet"),
        (LLAMA, {"rope_scaling": {"rope_type": "yran", "factor": 2}}, "rope_scaling.*yran"),
        (LLAMA, {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.*factor"),
        (LLAMA, {"rope_theta": 0}, "rope_theta is a positive number"),
        (LLAMA, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "RoPE of no layer"),
        (GEMMA | {"layer_types": ["sliding_attention"] * 2}, {"rope_theta": 5}, "RoPE of no layer"),
        (LLAMA, {"rope_scaling": YARN, "rope_parameters": {"factor": 2.0}}, "factor would be overruled"),
        (LLAMA, {"rope_scaling": 4}, "rope_scaling is no mapping"),
        (LLAMA, {"sliding_window": 4}, "unknown key 'sliding_window'"),
        (LLAMA, {"hidden_size": 64}, "model.config.hidden_size is 32"),
        (LLAMA, {"num_attention_heads": 4}, "model.config.num_attention_heads is 2"),
        (LLAMA, {"tie_word_embeddings": True}, "model.config.tie_word_embeddings"),
        (LLAMA, {"rope_theta": 5, "mlp_bias": True}, r"^model.config.mlp_bias cannot change.*is absent"),
        (LLAMA, {"attention_dropout": "much"}, "attention_dropout"),
        (GPT2, {"max_position_embeddings": 128}, r"max_position_embeddings cannot change.*wpe.*\[128, 32\]"),
        (GPT2, {"rope_theta": 5}, "model.config.rope_theta: this gpt2 model has no rope"),
        (GPT2, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "gpt2 model has no rope"),
        (QWEN, {"sliding_window": 4}, "model.config.sliding_window: no layer.*use_sliding_window"),
    ],
)
def test_keys_that_cannot_work_are_refused_before_tokenizing(tmp_path, architecture, keys, message):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "base", architecture), pairs(4))
    with refused(message):
        rayapp.train(recipe, {"model.config": keys, "data.sequence_length": 64}, local=True)
    assert not list(tmp_path.glob("runs/tokens/*.shard"))


def test_rope_by_kind_of_layer_changes_for_full_attention():
    architecture = {"model_type": "gemma4_text"}
    before, after = (
        config_of(Model(architecture=architecture, config=keys)).rope_parameters
        for keys in ({}, {"rope_theta": 5})
    )
    assert after == before | {"full_attention": before["full_attention"] | {"rope_theta": 5}}


def test_a_longer_context_keeps_the_length_that_scaling_goes_by():
    config = config_of(
        Model(architecture=GROUPED | {"rope_scaling": YARN}, config={"max_position_embeddings": 256})
    )
    assert config.rope_parameters["original_max_position_embeddings"] == 64


@pytest.mark.parametrize(
    ("parent", "config", "change", "message"),
    [
        ({"rope_parameters": {"rope_theta": 50.0}}, {}, {"rope_scaling": YARN}, "discard the rope_theta"),
        ({"rope_scaling": YARN}, {}, {"rope_parameters": {"factor": 2.0}}, "factor would be overruled"),
        ({}, {"rope_theta": 5}, {"rope_theta": 7}, "overruled"),
        ({}, {"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.2}, "overruled by model.config.rms_norm_eps"),
        ({}, {}, {"rope_scaling": YARN, "max_position_embeddings": 256}, "Add original_max\\w+: 64"),
    ],
)
def test_a_change_of_architecture_that_would_go_wrong_works_as_config(parent, config, change, message):
    before = Model(architecture=GROUPED | parent, config=config)
    with refused(message):
        same_weights.require_same_weights(
            before, Model(architecture=GROUPED | parent | change, config=config)
        )
    same_weights.require_same_weights(before, Model(architecture=GROUPED | parent, config=config | change))


def test_a_buffer_that_loading_would_bring_back_is_refused(monkeypatch):
    def create(*arguments, real=build.create):
        model = real(*arguments)
        model.model.rotary_emb._non_persistent_buffers_set.clear()
        return model

    monkeypatch.setattr(build, "create", create)
    with refused("model.config.rope_theta cannot change.*inv_freq"):
        same_weights.require_same_weights(
            Model(architecture=LLAMA), Model(architecture=LLAMA, config={"rope_theta": 5})
        )


def branch(parent, folder, *overrides):
    where = [f"storage={folder}", f"train.init_from={parent.folder}@8"]
    return rayapp.train(parent.folder, [*where, *overrides], local=True).folder


@pytest.mark.parametrize("section", ["architecture", "config"])
def test_a_branch_may_change_rope(unbroken, tmp_path, section):
    run = branch(unbroken, tmp_path, f"model.{section}.rope_theta=2")
    config = AutoConfig.from_pretrained(f"{run}/model")
    assert config.rope_parameters["rope_theta"] == 2
    at_branch = rayapp.export(f"{unbroken.folder}@8", tmp_path / "at-branch")
    model = AutoModelForCausalLM.from_pretrained(at_branch, config=config)
    expected = loss_of(model, rayapp.peek(run, step=9, local=True))
    assert metrics(run)[8]["loss"] == pytest.approx(expected, abs=1e-5)
    assert abs(expected - metrics(unbroken.folder)[8]["loss"]) > 1e-4
    with refused(f"Changing model.{section}.rope_theta from 2 to 3.*branch"):
        rayapp.train(run, [f"model.{section}.rope_theta=3"], local=True)


def test_a_branch_may_add_dropout(unbroken, tmp_path):
    run = branch(unbroken, tmp_path, "model.architecture.attention_dropout=0.5")
    assert metrics(run, "batch_hash") == metrics(unbroken.folder, "batch_hash")
    assert abs(metrics(run)[8]["loss"] - metrics(unbroken.folder)[8]["loss"]) > 1e-4


@pytest.mark.parametrize(
    "override",
    [
        "architecture.num_attention_heads=4",
        "architecture.attention_bias=true",
        "architecture.rope_thet=2",
        "config.head_dim=8",
        "config.attention_bias=true",
    ],
)
def test_a_branch_keeps_its_weights(unbroken, tmp_path, override):
    with refused(override.partition(".")[2].partition("=")[0]):
        branch(unbroken, tmp_path, f"model.{override}")
    assert not list(tmp_path.glob("*/run.json"))


def test_a_resumed_run_tells_null_from_unset(tmp_path):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "base", MISTRAL), pairs(4), "dpo")
    run = rayapp.train(recipe, {"data.sequence_length": 64}, local=True).folder
    with refused("Changing model.config.sliding_window"):
        rayapp.train(run, ["model.config.sliding_window=null"], local=True)
    with refused("model.config.rope_theta.*reference"):
        rayapp.train(run, ["name=b", "train.init_from=run@1", "model.config.rope_theta=5"], local=True)
