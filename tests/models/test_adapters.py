"""An adapter's folder is a model, and the adapters that rayapp writes load in peft and transformers."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rayapp
from rayapp.models.inference import load_on_cpu
from tests.chats import make_model, refused
from tests.families import class_of, make_family
from tests.helpers import LLAMA, MIXTRAL, metrics
from tests.models.test_published import IDS, edit_json, train, verbs

TIED = LLAMA | {"tie_word_embeddings": True}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@torch.no_grad()
def assert_alike(first, second):
    torch.testing.assert_close(first.eval()(IDS).logits, second.eval()(IDS).logits, atol=1e-4, rtol=1e-4)


def adapted(model, folder, config=None):
    """With every trained weight moved from where peft starts it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, config or peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def test_every_verb_takes_an_adapter_for_its_merged_model(tmp_path, chat_model):
    model = adapted(AutoModelForCausalLM.from_pretrained(chat_model), tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(chat_model, tmp_path / "merged"))
    results = []
    for source in (tmp_path / "adapter", merged):
        (folder := tmp_path / f"of-{source.name}").mkdir()
        *runs, text, (scores,), int8, exported = (verb() for verb in verbs(folder, source))
        losses = [loss for run in runs for (loss,) in metrics(run, "loss")]
        results.append((text, [*losses, scores.scores["loss"]], int8.folder, exported, runs[1] / "model"))
    (text, losses, *folders), (same_text, same_losses, *others) = results
    assert text == same_text and losses == pytest.approx(same_losses, abs=1e-5)
    for ours, theirs in zip(folders, others, strict=True):
        assert_alike(load_on_cpu(str(ours), False), load_on_cpu(str(theirs), False))
    stacked = tmp_path / "of-adapter/runs/lora"
    assert_alike(*(AutoModelForCausalLM.from_pretrained(stacked / one) for one in ("adapter", "model")))
    moved = (stacked / "adapter").rename(tmp_path / "moved")
    assert_alike(load_on_cpu(str(moved), False), AutoModelForCausalLM.from_pretrained(stacked / "model"))


KINDS = {
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True, use_rslora=True),
    "whole modules": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_pefts_logits(tmp_path, kind, tied):
    base = make_model(tmp_path / "base", TIED if tied else LLAMA)
    model = adapted(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", KINDS[kind]())
    assert_alike(
        AutoModelForCausalLM.from_pretrained(rayapp.export(tmp_path / "adapter", tmp_path / "out")), model
    )


@pytest.mark.parametrize(
    "architecture, more",
    [
        (LLAMA, {}),
        (LLAMA, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"trainable_token_indices": [330]}),
    ],
    ids=["frozen", "trained", "tied", "only the new"],
)
def test_an_adapter_with_more_tokens(tmp_path, architecture, more):
    base = make_model(tmp_path / "base", architecture)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["novel"])
    model.resize_token_embeddings(len(tokenizer))
    model = adapted(model, tmp_path / "adapter", peft.LoraConfig(target_modules=["v_proj"], **more))
    tokenizer.save_pretrained(tmp_path / "adapter")
    output = rayapp.export(tmp_path / "adapter", tmp_path / "out")
    assert_alike(AutoModelForCausalLM.from_pretrained(output), model)
    assert len(AutoTokenizer.from_pretrained(output)) == len(tokenizer)


def test_where_the_base_is(tmp_path):
    base = make_model(tmp_path / "project/models/base")
    model = adapted(AutoModelForCausalLM.from_pretrained(base), adapter := tmp_path / "project/out/adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="models/base")
    assert_alike(load_on_cpu(str(adapter), False), model)
    shutil.copy(f"{base}/config.json", adapter)  # Some trainers put it there.
    assert_alike(load_on_cpu(str(adapter), False), model)
    for verb in (rayapp.export, rayapp.quantize):
        with refused("would replace"):
            verb(adapter, base, overwrite=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/base")
    with refused("an adapter for /gone/base, where there is no model"):
        rayapp.generate(adapter, "the")
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    assert_alike(AutoModelForCausalLM.from_pretrained(rayapp.export(adapter, tmp_path / "out")), model)


@pytest.mark.parametrize("family", ["qwen3.5", "llama4"])
@pytest.mark.parametrize("loader", ["whole", "language model"])
def test_an_adapter_for_a_model_with_a_tower(tmp_path, loader, family):
    base = make_family(tmp_path / "base", family, "float32")
    model = (class_of(family) if loader == "whole" else AutoModelForCausalLM).from_pretrained(base)
    model = adapted(model, tmp_path / "adapter")
    output = rayapp.export(tmp_path / "adapter", tmp_path / "out")
    assert_alike(class_of(family).from_pretrained(output), model)
    assert load_file(f"{output}/model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()


def test_an_adapter_that_does_not_fit_is_refused(tmp_path, chat_model):
    adapted(AutoModelForCausalLM.from_pretrained(chat_model), adapter := tmp_path / "adapter")
    file = adapter / "adapter_model.safetensors"
    weights = {key: one.clone() for key, one in load_file(file).items()}
    for changed, message in (
        ({key: one for key, one in weights.items() if "1.self_attn.v_proj.lora_B" not in key}, "it lacks"),
        (weights | {"base_model.model.other.lora_A.weight": torch.ones(2, 2)}, "no place for"),
        ({key: one[:, :3].contiguous() for key, one in weights.items()}, "Cannot merge"),
    ):
        save_file(changed, file)
        with refused(message):
            rayapp.generate(adapter, "the")
    edit_json(adapter / "adapter_config.json", task_type="SEQ_CLS")
    with refused("saved without its head"):
        rayapp.export(adapter, tmp_path / "out")
    edit_json(adapter / "adapter_config.json", task_type=None, layer_replication=[[0, 2], [1, 2]])
    with refused("layer_replication adapter"):
        rayapp.export(adapter, tmp_path / "out")
    edit_json(adapter / "adapter_config.json", layer_replication=None)
    file.rename(adapter / "adapter_model.bin")
    with refused("pickles"):
        rayapp.generate(adapter, "the")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(AutoModelForCausalLM.from_pretrained(chat_model), tmp_path / "prompt", prompt)
    with refused("PROMPT_TUNING adapter, which cannot be merged"):
        rayapp.generate(tmp_path / "prompt", "the")


@pytest.mark.parametrize("architecture", [LLAMA, TIED], ids=["untied", "tied"])
def test_trained_embeddings_reach_every_loader(tmp_path, architecture):
    base = make_model(tmp_path / "base", architecture)
    run = train(tmp_path, base, **{"model.lora.embeddings": True, "train.learning_rate": 0.05})
    for model in (
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter"),
        AutoModelForCausalLM.from_pretrained(run / "adapter"),
        load_on_cpu(str(run / "adapter"), False),
    ):
        assert_alike(model, AutoModelForCausalLM.from_pretrained(run / "model"))


def test_the_adapter_of_a_reward_model(tmp_path, chat_model):
    run = train(tmp_path, chat_model, "reward", **{"model.lora": True, "train.learning_rate": 0.05})
    merged = AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert_alike(
        peft.AutoPeftModelForSequenceClassification.from_pretrained(run / "adapter", num_labels=1), merged
    )
    rewards = [
        metrics(
            train(
                tmp_path, chat_model, "grpo", name=one, **{"train.grpo.rewards.judge.model": str(run / one)}
            ),
            "reward",
        )[0]
        for one in ("adapter", "model")
    ]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-4)


@pytest.mark.parametrize(
    "lora, changed, noted",
    [
        ({"dropout": 0.1}, {"q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3"}, False),
        ({"targets": ["gate_proj", "up_proj"]}, {"w1", "w3"}, True),
        ({"targets": ["v_proj", "down_proj"]}, {"v_proj", "w2"}, True),
        ({"experts": False}, {"q_proj", "k_proj", "v_proj", "o_proj"}, True),
    ],
    ids=["all", "gate and up", "down", "none"],
)
def test_which_experts_are_adapted(tmp_path, capsys, lora, changed, noted):
    base = make_model(tmp_path / "base", MIXTRAL)
    run = train(tmp_path, base, "dpo", **{"model.lora": lora})
    before, after = (load_file(Path(one, "model.safetensors")) for one in (base, run / "model"))
    assert {key.split(".")[-2] for key in before if not before[key].equal(after[key])} == changed
    assert ("get no adapter" in capsys.readouterr().out) == noted
    assert_alike(*(AutoModelForCausalLM.from_pretrained(run / one) for one in ("adapter", "model")))
    if "w2" in changed:
        weights = load_file(run / "adapter/adapter_model.safetensors")
        kept = {key: one.clone() for key, one in weights.items() if "experts" not in key}
        save_file(kept, run / "adapter/adapter_model.safetensors")
        (run / "adapter/rayapp_checksums.json").unlink()
        with refused("it lacks .*experts"):
            load_on_cpu(str(run / "adapter"), False)
