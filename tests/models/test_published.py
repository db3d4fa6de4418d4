"""Checkpoints as people publish them: each trains as it is, or is refused with the cause."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import rayapp
from rayapp.models import side_files
from rayapp.tabular.model.pretrained import load_bare_model
from tests.chats import chat_recipe, make_model, make_tokenizer, pairs, refused
from tests.families import make_family
from tests.helpers import LLAMA, MIXTRAL, ROOT, WORDS, metrics
from tests.test_stored_formats import assert_resumes

IDS = torch.arange(5, 25)[None]


def edit_weights(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change({key: one.clone() for key, one in load_file(file).items()}), file, {"format": "pt"})
    return str(folder)


def edit_json(path, without=(), **keys):
    content = json.loads(Path(path).read_bytes()) | keys
    Path(path).write_text(json.dumps({key: one for key, one in content.items() if key not in without}))


def read_json(*parts):
    return json.loads(Path(*parts).read_bytes())


def train(folder, model, objective="sft", **overrides):
    recipe = chat_recipe(folder, str(model), pairs(8), objective)
    return Path(rayapp.train(recipe, {"train.steps": 2} | overrides, local=True).folder)


def verbs(folder, model):
    (text := folder / "a.txt").write_text(" ".join(WORDS))
    return [
        lambda: train(folder, model),
        lambda: train(folder, model, name="lora", **{"model.lora": True, "cluster.parallelism": "fsdp"}),
        lambda: train(folder, model, "reward", name="reward"),
        lambda: rayapp.generate(model, "the", max_new_tokens=1),
        lambda: rayapp.eval_perplexity(model, text, local=True),
        lambda: rayapp.quantize(model, folder / "int8"),
        lambda: rayapp.export(model, folder / "out"),
    ]


def without(part):
    return lambda weights: {key: one for key, one in weights.items() if part not in key}


DEFECTS = {
    "other names": (
        LLAMA,
        lambda weights: {f"_orig_mod.{key}": one for key, one in weights.items()},
        r"it lacks \S+ and \d+ more. Its files hold other names, such as _orig_mod",
    ),
    "a norm": (LLAMA, without("1.input_layernorm"), "lacks model.layers.1.input_layernorm.weight"),
    "an expert": (MIXTRAL, without("0.block_sparse_moe.experts.1."), r"layers.0.mlp.experts.\w+_proj"),
    "a part of an expert": (MIXTRAL, without("0.block_sparse_moe.experts.1.w3"), r"experts.gate_up_proj"),
    "integers": (
        LLAMA,
        lambda weights: weights | {"model.norm.weight": torch.ones(32, dtype=torch.int8)},
        "model.norm.weight is stored as I8",
    ),
    "a shape": (
        LLAMA,
        lambda weights: weights | {"model.norm.weight": torch.ones(7)},
        r"model.norm.weight has the shape \[7\], and not \[32\]",
    ),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_no_verb_makes_up_a_weight(tmp_path, defect):
    architecture, change, message = DEFECTS[defect]
    model = edit_weights(make_model(tmp_path / "base", architecture), change)
    for verb in verbs(tmp_path, model):
        with refused(message):
            verb()


def test_only_a_reward_model_gets_a_new_head(tmp_path):
    model = edit_weights(make_model(tmp_path / "base"), without("lm_head"))
    with refused("lacks lm_head.weight"):
        train(tmp_path, model)
    scorer = shutil.copytree(train(tmp_path, model, "reward", name="reward") / "model", tmp_path / "scorer")
    (scorer / "rayapp_checksums.json").unlink()
    with refused("lacks score.weight"):
        train(tmp_path, edit_weights(scorer, without("score")), "reward", name="again")


def test_every_verb_names_an_unused_weight(tmp_path, capsys):
    model = edit_weights(
        make_model(tmp_path / "base"), lambda weights: weights | {"v_head.bias": torch.ones(1)}
    )
    for verb in verbs(tmp_path, model):
        verb()
        assert "".join(capsys.readouterr()).count("does not use: v_head.bias.") == 1


@pytest.mark.parametrize(
    "file, invalid",
    [("generation_config.json", {}), ("generation_config.json", {"max_new_tokens": -1}), ("config.json", {})],
    ids=["without do_sample", "unloadable", "in the config"],
)
def test_odd_sampling_settings(tmp_path, file, invalid):
    model = make_model(tmp_path / "base")
    edit_json(f"{model}/{file}", ["_from_model_config"], temperature=0.7, top_p=0.8, **invalid)
    if file == "config.json":
        Path(model, "generation_config.json").unlink()
    exported = rayapp.export(train(tmp_path, model), tmp_path / "out", step=2, dtype="float32")
    loaded = AutoModelForCausalLM.from_pretrained(exported).generation_config
    assert (loaded.temperature, loaded.top_p, loaded.eos_token_id) == (0.7, 0.8, [2, 0])


def test_a_weight_that_is_no_number(tmp_path):
    nan = {"model.norm.weight": torch.full((32,), torch.nan)}
    model = edit_weights(make_model(tmp_path / "base"), lambda weights: weights | nan)
    for verb in verbs(tmp_path, model)[:5]:
        with refused("no numbers"):
            verb()


def test_a_classifier_gets_a_new_head_and_its_int8_copy_gives_rewards(tmp_path):
    base = make_model(tmp_path / "base")
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=3).save_pretrained(base)
    run = train(tmp_path, base, "reward", **{"train.learning_rate": 0.02})
    assert metrics(run, "loss")[0][0] == pytest.approx(math.log(2))
    policy, small = make_model(tmp_path / "policy"), rayapp.quantize(run, tmp_path / "int8").folder
    exact, rounded = (
        metrics(
            train(tmp_path, policy, "grpo", name=name, **{"train.grpo.rewards.judge.model": judge}), "reward"
        )[0]
        for name, judge in (("exact", str(run)), ("rounded", small))
    )
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.02)


def test_the_encoder_of_a_table_is_whole_and_may_be_an_adapter(tmp_path):
    config = AutoConfig.for_model(**LLAMA | {"model_type": "bert", "vocab_size": 40})
    AutoModelForMaskedLM.from_config(config).save_pretrained(base := str(tmp_path / "bert"))
    with refused("lacks pooler"):
        load_bare_model(base, True, needs_pooler=True)
    lora = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    (adapted := peft.get_peft_model(load_bare_model(base, True), lora)).save_pretrained(tmp_path / "adapter")
    merged = load_bare_model(str(tmp_path / "adapter"), True)
    torch.testing.assert_close(merged(IDS).last_hidden_state, adapted.eval()(IDS).last_hidden_state)
    with refused("lacks encoder.layer.0"):
        load_bare_model(edit_weights(base, without("layer.0.")), True)


def test_a_token_beyond_the_embeddings(tmp_path):
    model = make_model(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(model)
    size = len(tokenizer)
    tokenizer.add_tokens(["<picture>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    for verb in verbs(tmp_path, model):
        verb()
    assert AutoConfig.from_pretrained(tmp_path / "runs/run/model").vocab_size == size
    with refused(f"holds the token <picture> \\(id {size}\\)"):
        train(
            tmp_path, model, name="written", **{"data.chat_template": "<picture>" + tokenizer.chat_template}
        )
    Path(model, "chat_template.jinja").write_text("<picture>" + tokenizer.chat_template)
    with refused("holds the token <picture>"):
        rayapp.generate(model, "the")
    tokenizer.add_tokens(["ordinary"])
    tokenizer.save_pretrained(model)
    with refused(f"The tokenizer has {size + 2} tokens"):
        train(tmp_path, model, name="ordinary")


def test_a_model_with_more_embeddings_than_outputs_grows(tmp_path):
    size = len(make_tokenizer(base := tmp_path / "base"))
    text = LLAMA | {
        "model_type": "mllama_text_model",
        "num_key_value_heads": 1,
        "cross_attention_layers": [1],
    }
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_global_layers": 1, "intermediate_size": 16}
    vision |= {"image_size": 14, "intermediate_layers_indices": [0], "vision_output_dim": 32}
    text |= {"vocab_size": size, "pad_token_id": 0}
    config = AutoConfig.for_model("mllama", text_config=text, vision_config=vision)
    (before := AutoModelForImageTextToText.from_config(config)).save_pretrained(base)
    (tmp_path / "a.txt").write_text(" ".join(WORDS) + "\n")
    source = {"path": str(tmp_path / "a.txt"), "perturbation": "reverse_full"}
    run = train(tmp_path, base, "pretrain", **{"data.sources.chats": source, "data.sequence_length": 8})
    after = AutoModelForImageTextToText.from_pretrained(run / "model")
    assert (after.get_input_embeddings().num_embeddings, after.lm_head.out_features) == (size + 9, size + 1)
    torch.testing.assert_close(after.lm_head.weight[:size], before.lm_head.weight, atol=0.01, rtol=0)


@pytest.mark.parametrize("kind, family", [("yarn", "llama"), ("dynamic", "llama"), ("linear", "olmo3")])
def test_a_scaled_context(tmp_path, kind, family):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    scaled = {"model_type": family, "max_position_embeddings": 32, "rope_parameters": rope}
    if family == "olmo3":
        by_type = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
        scaled |= {"rope_parameters": by_type, "layer_types": list(by_type)}
    model = make_model(tmp_path / "base", LLAMA | scaled)
    train(tmp_path, model, **{"data.sequence_length": 128})
    with refused("context is 128 tokens"):
        train(tmp_path, model, name="longer", **{"data.sequence_length": 129})


def test_what_would_fail_at_the_export_fails_before_the_first_step(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr(side_files, "_replace_template", lambda *_: int("x"))
    with refused("could not be exported"):
        train(
            tmp_path, chat_model, **{"data.chat_template": "{{ messages | map(attribute='content') | join }}"}
        )
    assert not list(tmp_path.glob("runs/run/checkpoints/*"))


def test_the_bases_files_stay_as_other_loaders_know_them(tmp_path):
    base = Path(make_model(tmp_path / "base", LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1}))
    edit_json(base / "config.json", ("rope_parameters", "dtype"), rope_theta=1e6, torch_dtype="bfloat16")
    kept = ["LICENSE.txt", "USE_POLICY.md", "tokenizer.model.v3", "video_preprocessor_config.json"]
    templates = ["additional_chat_templates/tools.jinja", "chat_template.json"]
    (base / "additional_chat_templates").mkdir()
    for name in (*kept, *templates, "optimizer.pt", "trainer_state.json"):
        (base / name).write_text("{}")
    run = train(tmp_path, base, **{"model.lora": True})
    for folder in (run / "model", run / "adapter", Path(rayapp.export(run, tmp_path / "out"))):
        for name in (*kept, *templates, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            assert (folder / name).read_bytes() == (base / name).read_bytes()
        assert not (folder / "optimizer.pt").exists() and not (folder / "trainer_state.json").exists()
    assert read_json(run, "model/config.json") == read_json(base, "config.json") | dict.fromkeys(
        ("dtype", "torch_dtype"), "float32"
    )

    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    other = train(tmp_path, base, name="other", **{"data.chat_template": template}) / "model"
    assert AutoTokenizer.from_pretrained(other).chat_template == template
    assert all((other / name).exists() for name in kept) and not any(
        (other / name).exists() for name in templates
    )


def test_named_templates_stay(tmp_path):
    base = Path(make_model(tmp_path / "base"))
    templates = {"default": (base / "chat_template.jinja").read_text(), "rag": "{{ documents }}"}
    (base / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": one} for name, one in templates.items()]
    edit_json(base / "tokenizer_config.json", chat_template=listed)
    model = train(tmp_path, base, **{"data.special_tokens": ["<|im_end|>"]}) / "model"
    assert AutoTokenizer.from_pretrained(model).chat_template == templates
    assert read_json(model, "tokenizer_config.json")["rayapp_special_tokens"] == ["<|im_end|>"]


def test_weights_under_another_file_name_are_not_mistaken(tmp_path):
    edit_json(f"{make_model(tmp_path / 'base')}/config.json", transformers_weights="tuned.safetensors")
    with refused("has its weights in tuned.safetensors"):
        rayapp.quantize(tmp_path / "base", tmp_path / "int8")


def test_a_new_model_states_its_rope_for_older_loaders_too(recipe):
    rope = {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}
    run = rayapp.train(
        recipe, {"train.steps": 1, "model.architecture.rope_parameters": rope}, local=True
    ).folder
    config = read_json(run, "model/config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 2.0)
    assert AutoConfig.from_pretrained(f"{run}/model").rope_parameters == rope


def test_a_head_that_differs_from_the_embeddings_is_not_called_tied(tmp_path):
    base = make_model(tmp_path / "base")
    edit_json(f"{base}/config.json", tie_word_embeddings=True)
    assert read_json(train(tmp_path, base), "model/config.json")["tie_word_embeddings"] is False


def test_weights_for_other_loaders_are_passed_on(tmp_path):
    extra = {"mtp.fc.weight": torch.rand(4, 4).bfloat16()}
    base = edit_weights(make_family(tmp_path / "base", "qwen3.5"), lambda weights: weights | extra)
    run = train(tmp_path, base, **{"data.sequence_length": 200})
    for folder in (run / "model", rayapp.quantize(run, tmp_path / "int8").folder):
        assert load_file(f"{folder}/model.safetensors")["mtp.fc.weight"].equal(extra["mtp.fc.weight"])


def test_the_types_of_an_export(tmp_path):
    def mixed(weights):
        return {key: one + 1e-3 if "norm" in key else one.bfloat16() for key, one in weights.items()}

    def stored(folder):
        weights = load_file(f"{folder}/model.safetensors")
        return {one.dtype for one in weights.values()}, read_json(folder, "config.json")["dtype"]

    base = edit_weights(make_model(tmp_path / "base"), mixed)
    edit_json(f"{base}/config.json", dtype="bfloat16")
    run = train(tmp_path, base, **{"model.lora": True, "train.precision": "bfloat16", "export.dtype": "auto"})
    assert stored(run / "model") == ({torch.bfloat16, torch.float32}, "bfloat16")
    before, after = (load_file(f"{one}/model.safetensors") for one in (base, run / "model"))
    assert after["model.norm.weight"].equal(before["model.norm.weight"])
    for dtype in ("float32", "bfloat16", "float16"):
        for name, source in (("run", run), ("folder", base)):
            output = rayapp.export(source, tmp_path / f"{name}-{dtype}", dtype=dtype)
            assert stored(output) == ({getattr(torch, dtype)}, dtype)
    exact = load_file(tmp_path / "run-float32/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert not exact.equal(exact.bfloat16().float())  # From the checkpoint, and not from the rounded model.
    assert exact.bfloat16().equal(after["model.layers.0.mlp.up_proj.weight"])

    edit_weights(base, lambda weights: weights | {"model.norm.weight": torch.full((32,), 1e5)})
    with refused("beyond the range of float16"):
        rayapp.export(base, tmp_path / "none", dtype="float16")
    with refused("beyond the range of float16"):
        train(tmp_path, base, name="narrow", **{"export.dtype": "float16"})
    assert not list(tmp_path.glob("runs/narrow/checkpoints/*"))
    with refused("one of float32"):
        rayapp.export(base, tmp_path / "none", dtype="int4")


def test_a_finished_run_is_exported_again_in_another_type(tmp_path, chat_model):
    sizes = [
        (train(tmp_path, chat_model, **{"export.dtype": dtype}) / "model/model.safetensors").stat().st_size
        for dtype in ("float32", "bfloat16")
    ]
    assert sizes[1] < 0.55 * sizes[0]


@pytest.mark.parametrize("name", ["gemma3", "llama4", "glm4.5"])
def test_a_run_that_began_with_other_layers_goes_on_with_them(tmp_path, monkeypatch, capsys, name):
    """With adapters on its tower, without its tower, and without adapters on its experts."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/published-1", tmp_path / "copy"))
    assert_resumes(f"runs/{name}/recipe.yaml", f"expected/{name}", capsys)
    assert rayapp.export(f"runs/{name}", "early", step=4)
