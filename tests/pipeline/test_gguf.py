"""transformers reads the files here. benchmarks/llama_cpp.py runs them in llama.cpp."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import rayapp
from rayapp import storage
from rayapp.cli.commands import app
from rayapp.models import gguf_vocabulary
from tests import chats
from tests.chats import END, EOS, refused
from tests.families import rope, stretched
from tests.ggufs import MODELS, change_json, make_model
from tests.helpers import MIXTRAL

IDS = torch.arange(5, 45)[None]


def read(file):
    reader = gguf.GGUFReader(file)
    settings = {key.removeprefix("tokenizer.ggml."): one.contents() for key, one in reader.fields.items()}
    return settings, {one.name: one for one in reader.tensors}


def exported(source, **options):
    return read(rayapp.export(source, f"{source}.gguf", format="gguf", overwrite=True, **options))


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_its_weights_and_its_tokenizer(tmp_path, name):
    source = make_model(tmp_path / "model", name)
    (settings, tensors), model = exported(source), AutoModelForCausalLM.from_pretrained(source)
    kind, tokenizer = MODELS[name][1], AutoTokenizer.from_pretrained(source)
    assert settings["pre"] == ("default" if kind == "sentencepiece" else kind)
    assert settings["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert len(set(settings["tokens"])) == len(values(tensors["token_embd.weight"])) == len(tokenizer) + 5
    assert (
        settings["token_type"][2] == gguf.TokenType.CONTROL
        and settings["token_type"][-1] == gguf.TokenType.UNUSED
    )
    assert settings["add_bos_token"] == (kind in ("sentencepiece", "llama-bpe", "tekken"))
    assert ("output.weight" in tensors) != model.config.tie_word_embeddings
    # With the original's config, since transformers takes neither biases nor RoPE's scaling from a file.
    config = AutoConfig.for_model(**model.config.to_dict() | {"model_type": settings["general.architecture"]})
    again = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", config=config)
    with torch.no_grad():
        torch.testing.assert_close(again(IDS).logits, model(IDS).logits)


def test_scaled_rope_and_sliding_windows_are_not_dropped(tmp_path, capsys):
    settings, _ = exported(make_model(tmp_path / "qwen2", "qwen2"))
    scaling = [settings[f"qwen2.rope.scaling.{key}"] for key in ("type", "factor", "original_context_length")]
    assert scaling == ["yarn", 4, 128] and settings["qwen2.rope.freq_base"] == 1e6
    factors = values(exported(make_model(tmp_path / "llama3", "llama3"))[1]["rope_freqs.weight"])
    assert factors[0] == 1 and 1 < factors[1] < 8 and factors[2:] == pytest.approx([8] * 6)
    settings, _ = exported(make_model(tmp_path / "mistral", "mistral", sliding_window=100))
    assert (settings["llama.context_length"], settings["llama.attention.key_length"]) == (100, 32)
    assert "no sliding window" in "".join(capsys.readouterr())


def test_the_types(tmp_path):
    source = make_model(tmp_path / "model", "gpt2", n_inner=40)
    exact = {name: values(one).copy() for name, one in exported(source)[1].items()}
    for dtype, kind, error in (
        ("q8_0", "Q8_0", 1 / 200),
        ("bfloat16", "BF16", 1 / 256),
        ("float16", "F16", 1e-3),
    ):
        _, tensors = exported(source, dtype=dtype)
        types = {name: one.tensor_type.name for name, one in tensors.items()}
        assert types["token_embd.weight"] == types["blk.0.ffn_up.weight"] == kind
        assert types["blk.0.ffn_down.weight"] == kind.replace("Q8_0", "F16")  # Its rows have 40 weights.
        assert types["position_embd.weight"] == types["output_norm.weight"] == "F32"
        for name, one in tensors.items():
            assert np.abs(values(one) - exact[name]).max() <= error * np.abs(exact[name]).max()
    half = rayapp.export(source, tmp_path / "half", dtype="bfloat16")
    assert exported(half)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_BF16


def test_a_chat_stops_at_the_end_of_its_turn_and_begins_as_in_training(tmp_path):
    source = make_model(tmp_path / "model", "llama3")
    change_json(source, "generation_config.json", eos_token_id=[0, 77], _from_model_config=False)
    settings, _ = exported(source)
    assert [settings[f"{kind}_token_id"] for kind in ("eos", "eot", "eom", "bos")] == [2, 0, 77, 3]
    assert settings["tokenizer.chat_template"] == Path(source, "chat_template.jinja").read_text()

    template = chats.SIMPLE + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    Path(source, "chat_template.jinja").write_text(template)
    settings, _ = exported(source)
    assert not settings["add_bos_token"]
    # llama.cpp gives the template the file's EOS token, which is now another.
    tokenizer, chat = AutoTokenizer.from_pretrained(source), [chats.user("a")]
    theirs = {"chat_template": settings["tokenizer.chat_template"], "eos_token": END}
    assert tokenizer.apply_chat_template(chat, tokenize=False, **theirs).endswith(END + EOS)


def test_added_tokens_beyond_the_embeddings_are_left_out(tmp_path):
    source = make_model(tmp_path / "model", "llama")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([f"<new{number}>" for number in range(7)])
    tokenizer.save_pretrained(source)
    settings, tensors = exported(source)
    assert len(settings["tokens"]) == len(values(tensors["output.weight"]))
    assert (settings["tokens"][-1], settings["token_type"][-1]) == ("<new4>", gguf.TokenType.USER_DEFINED)


def test_sentencepiece_merges_become_scores(tmp_path, capsys):
    source = make_model(tmp_path / "model", "llama2")
    settings, _ = exported(source)
    scores = dict(zip(settings["tokens"], settings["scores"], strict=True))
    merges = json.loads(Path(source, "tokenizer.json").read_bytes())["model"]["merges"]
    in_order = [scores[token] for token in dict.fromkeys(map("".join, merges))]
    assert in_order == sorted(set(in_order), reverse=True) and len(in_order) > 20
    assert settings["add_space_prefix"] and settings["token_type"].count(gguf.TokenType.BYTE) == 256
    assert "Warning" not in "".join(capsys.readouterr())


def test_the_patterns_are_the_published_ones():
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    assert (TikTokenConverter().pattern, PRETOKENIZE_REGEX) == (gguf_vocabulary.LLAMA3, gguf_vocabulary.QWEN2)


def test_a_run_with_a_trained_tokenizer(recipe, tmp_path):
    """As a Qwen 2, for which transformers replaces any tokenizer's pattern."""
    changes = ["model.architecture.model_type=qwen2", "model.architecture.num_key_value_heads=1"]
    run = rayapp.train(recipe, [*changes, "train.steps=8", "train.eval_rows=2"], local=True).folder
    flags = ["--format", "gguf", "--dtype", "q8_0", "--output", str(tmp_path / "last")]
    assert CliRunner().invoke(app, ["export", run, *flags], catch_exceptions=False).exit_code == 0
    assert {one.name for one in (tmp_path / "last").iterdir()} == {
        "model.gguf",
        "README.md",
        storage.MANIFEST,
    }
    settings, last = read(tmp_path / "last/model.gguf")
    assert (settings["pre"], settings["add_bos_token"], settings["tokens"][settings["eos_token_id"]]) == (
        "gpt-2",
        False,
        EOS,
    )
    plain = rayapp.export(f"{run}@4", tmp_path / "plain")
    settings, expected = exported(plain)
    early = read(rayapp.export(f"{run}@4", tmp_path / "early.gguf", format="gguf"))[1]
    assert settings["pre"] == "gpt-2" and early.keys() == last.keys()
    assert all(np.array_equal(early[name].data, expected[name].data) for name in early)
    assert not np.array_equal(early["output_norm.weight"].data, last["output_norm.weight"].data)


def test_mistakes_leave_nothing_behind(tmp_path):
    good, lowered, large = (make_model(tmp_path / name, "llama") for name in ("good", "lowered", "large"))
    change_json(lowered, "tokenizer.json", normalizer={"type": "Lowercase"})
    tensors = safetensors.torch.load_file(f"{large}/model.safetensors")
    safetensors.torch.save_file(
        tensors | {"lm_head.weight": tensors["lm_head.weight"] * 1e6}, f"{large}/model.safetensors"
    )
    (tmp_path / "mine.gguf").write_text("mine")
    cases = [
        (chats.make_model(tmp_path / "mixtral", MIXTRAL), {}, "is a mixtral.*convert_hf_to_gguf.py"),
        (make_model(tmp_path / "gelu", "llama", hidden_act="gelu"), {}, "hidden_act='gelu'"),
        (make_model(tmp_path / "ntk", "llama", **rope("dynamic", factor=2.0)), {}, "rope_type='dynamic'"),
        (make_model(tmp_path / "yarn", "qwen3", **stretched("yarn", 4.0, beta_fast=8)), {}, "beta_fast=8"),
        (make_model(tmp_path / "heads", "qwen2", head_dim=32), {}, "head_dim=32"),
        (rayapp.quantize(good, tmp_path / "int8").folder, {}, "is quantized"),
        (lowered, {}, "normalizer Lowercase"),
        (large, {"dtype": "float16"}, "too large for F16"),
        (good, {"dtype": "q4_0"}, "auto, q8_0, not 'q4_0'"),
        (good, {"dtype": "q8_0", "format": "huggingface"}, "a type of --format gguf"),
        (good, {"output": tmp_path / "mine.gguf"}, "exists"),
    ]
    before = set(tmp_path.rglob("*"))
    for number, (source, options, message) in enumerate(cases):
        with refused(message):
            rayapp.export(
                source, **{"output": tmp_path / ("new", "new.gguf")[number % 2], "format": "gguf"} | options
            )
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "mine.gguf").read_text() == "mine"


def test_a_folder_keeps_the_licence_and_a_file_goes_to_a_bucket(tmp_path, s3):
    source = make_model(tmp_path / "model", "llama")
    Path(source, "LICENSE").write_text("Terms")
    folder = Path(rayapp.export(source, tmp_path / "out", format="gguf"))
    uri = rayapp.export(source, f"{s3.new_bucket()}/a.gguf", format="gguf")
    assert storage.read_bytes(uri) == (folder / "model.gguf").read_bytes()
    assert (folder / "LICENSE").read_text() == "Terms"
